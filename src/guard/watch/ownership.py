"""Whose a checkpoint is, when other runs share the working directory.

Whether a log is this run's, when other runs are writing in the same places.
"""

import os
import re
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct, field

from guard.command.places import mentioned_paths, named_by, named_places
from guard.core import clock, jsonio, procfs
from guard.core.clock import epoch_ns
from guard.core.paths import within
from guard.runs import checkpoints, markers
from guard.runs.lookup import all_runs
from guard.runs.records import Attempt, Checkpoint, Manifest, Search
from guard.runs.run import RecordError, RunFolder, liveness
from guard.watch.open_files import open_for_writing
from guard.watch.scanner import holds

Owner = Literal["run", "unknown", "other"]

_MAX_OPENED = 4096

LogOwner = Literal["run", "other", "unknown"]

_WRITER_PID = re.compile(r"\.tfevents\.\d+\..*?\.(\d+)\.\d+(?:\.v2)?$")


class _Outline(Struct):
    cwd: str
    search: Search = field(default_factory=Search)
    attempts: list[Attempt] = []


class _Rival(Struct):
    """Another run that has been alive at some time during this one."""

    run: RunFolder
    spans_ns: list[tuple[int, float]]
    guessed: list[str]
    named: set[str]
    pid: int | None  # of its supervisor, while that is alive on this host


class Ownership:
    def __init__(
        self,
        run: RunFolder,
        named: Iterable[str],
        since_ns: int,
        is_checkpoint_folder: Callable[[str], bool],
    ) -> None:
        self._is_checkpoint_folder = is_checkpoint_folder
        self.named = set(named)
        self._run = run
        self._output = os.path.realpath(run.output_dir)
        self._since_ns = since_ns
        self._opened: dict[int, Owner] = {}  # by inode, which a draft keeps when it is renamed
        self._manifests: dict[str, tuple[int, int]] = {}
        self._rivals: dict[str, _Rival] = {}
        self._claims: dict[str, tuple[tuple[int, int], array[int]]] = {}
        self._others: list[RunFolder] = []
        self.open_elsewhere: set[str] = set()

    def note_open(self, inode: int, owner: Owner) -> None:
        self._opened[inode] = owner
        if len(self._opened) > _MAX_OPENED:
            del self._opened[next(iter(self._opened))]

    def forget(self, inodes: Iterable[int]) -> None:
        """A save is over: the next to use its files may be anyone."""
        for inode in inodes:
            self._opened.pop(inode, None)

    def refresh(self) -> None:
        """Catch up with the other runs, and with what they have open."""
        self._others = [run for run in all_runs(self._run.runs_dir) if run.id != self._run.id]
        for run in self._others:
            version = _version(f"{run.path}/manifest.json")
            if self._manifests.get(run.id) != version:
                self._manifests[run.id] = version
                self._rivals.pop(run.id, None)
                if (rival := _rival(run, self._is_checkpoint_folder)) and rival.spans_ns[-1][
                    1
                ] >= self._since_ns:
                    self._rivals[run.id] = rival
        self.open_elsewhere = set()
        for rival in self._rivals.values():
            if rival.pid is not None and not procfs.running(rival.pid):
                del self._manifests[rival.run.id]  # read it again, to learn when it died
            elif rival.pid is not None:
                tree = procfs.descendants(rival.pid)
                rival.named.update(named_by(tree[1:], self._is_checkpoint_folder))
                for path, found in open_for_writing(tree):
                    self.open_elsewhere.add(path)
                    self.note_open(found.st_ino, "other")

    def owner(self, path: str, inodes: Iterable[int], saved_ns: int) -> Owner:
        openers = set(map(self._opened.get, inodes))
        if "run" in openers or within(path, self._output):
            return "run"
        if "other" in openers:
            return "other"
        rivals = [
            rival
            for rival in self._rivals.values()
            if any(start <= saved_ns <= end for start, end in rival.spans_ns)
            and _closeness(path, [*rival.guessed, *rival.named])
        ]
        if not rivals:
            return "run"
        ours = _closeness(path, self.named)
        theirs = max(_closeness(path, rival.named) for rival in rivals)
        return "run" if ours > theirs else "other" if theirs > ours else "unknown"

    def overwritten(self, paths: set[str], modified_ns: int) -> str | None:
        """The id of the newest other run that had a checkpoint where this one now is."""
        if all(within(path, self._output) for path in paths):
            return None
        for run in reversed(self._others):
            claims = self._claims_of(run)
            if not any(hash(path) in claims for path in paths):
                continue
            if os.path.exists(run.path / markers.PENDING_BACKUP):
                return None  # what was there is in the store, and will be put back
            for theirs in checkpoints.read_checkpoints(run):
                # A live run may have seen the overwrite already, and marked its version as gone.
                held = theirs.present or run.id in self._rivals
                earlier = epoch_ns(theirs.written_at) + 10**6 <= modified_ns
                if held and earlier and paths.intersection(_paths(run, theirs)):
                    return run.id
        return None

    def _claims_of(self, run: RunFolder) -> "array[int]":
        """Hashes of the paths in a run's ledger, which take far less room than the paths."""
        version = _version(f"{run.path}/checkpoints.jsonl")
        if run.id not in self._claims or self._claims[run.id][0] != version:
            lines = jsonio.read_lines(run.checkpoints_file, Checkpoint)
            try:
                hashes = {hash(path) for line in lines for path in _paths(run, line)}
            except OSError:
                hashes = set()  # another user's
            self._claims[run.id] = version, array("q", hashes)
        return self._claims[run.id][1]


def _rival(run: RunFolder, is_checkpoint_folder: Callable[[str], bool]) -> _Rival | None:
    try:
        outline = run.read_manifest_as(_Outline)
        last = outline.attempts[-1]
        live = not last.ended_at and last.supervisor and liveness(run, last.supervisor)
        open_end = _version(str(run.status_file))[0] if live == "dead" else float("inf")
        spans_ns = [
            (epoch_ns(a.started_at), epoch_ns(a.ended_at) if a.ended_at else open_end)
            for a in outline.attempts
        ]
    except (RecordError, IndexError, ValueError):
        return None
    cwd = os.path.realpath(outline.cwd)
    named = {
        *named_places(last.command, cwd, is_checkpoint_folder),
        os.path.realpath(run.output_dir),
    }
    named.update(map(os.path.realpath, outline.search.watch))
    process = last.supervisor.process if last.supervisor and live == "alive" else None
    pid = process.pid if process and procfs.running(process.pid, process.start_ticks) else None
    return _Rival(run, spans_ns, [cwd], named, pid)


def _closeness(path: str, places: Iterable[str]) -> int:
    """How nearly one of the places names `path`; 0 if none holds it."""
    return max((len(place) for place in places if within(path, place)), default=0)


def _paths(run: RunFolder, checkpoint: Checkpoint) -> list[str]:
    if checkpoint.owner != "run":
        return []
    return [os.path.join(run.path, path) for path in checkpoints.file_hashes(checkpoint)]


def _version(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:
        return 0, 0
    return found.st_mtime_ns, found.st_size


class _Claim(NamedTuple):
    """What tells that a file is a certain run's."""

    cwd: str
    places: list[str]
    pid: int | None  # of its supervisor
    from_s: float = 0.0
    until_s: float = float("inf")

    def closeness(self, path: str) -> int:
        """A log may be in a place, or beside one, as metrics.csv is beside checkpoints/."""
        folder = os.path.dirname(path)
        beside = folder != self.cwd and folder in map(os.path.dirname, self.places)
        inside = (len(p) + 1 for p in self.places if holds(p, path) and not holds(p, self.cwd))
        return max([len(folder) * beside, *inside])

    def has_open(self, path: str) -> bool:
        for pid in procfs.descendants(self.pid)[1:] if self.pid else []:
            with suppress(OSError):
                for descriptor in os.listdir(f"/proc/{pid}/fd"):
                    link = f"/proc/{pid}/fd/{descriptor}"
                    with suppress(OSError):
                        if os.readlink(link) == path and os.lstat(link).st_mode & 0o200:
                            return True
        return False


class Rivals:
    """The other runs as they are now. They are read only if a question needs them."""

    def __init__(self, run: RunFolder, manifest: Manifest, places: list[str]) -> None:
        self._run = run
        self._since_s = clock.epoch_s(manifest.attempts[-1].started_at)
        self._own = _Claim(os.path.realpath(manifest.cwd), places, _pid(manifest))

    def owner(self, path: str, modified_s: float) -> LogOwner:
        if holds(os.path.realpath(self._run.output_dir), path):
            return "run"
        writer = _WRITER_PID.search(path)
        if writer and (folder := procfs.environment(int(writer[1])).get("GUARD_RUN_DIR")):
            return "run" if folder == str(self._run.path) else "other"
        rivals = [
            rival
            for rival in self._claims
            if rival.from_s <= modified_s <= rival.until_s
            and (holds(rival.cwd, path) or rival.closeness(path))
        ]
        if not rivals or self._own.has_open(path):
            return "run"
        ours, theirs = self._own.closeness(path), max(rival.closeness(path) for rival in rivals)
        if theirs > ours or any(rival.has_open(path) for rival in rivals):
            return "other"
        return "run" if ours > theirs else "unknown"

    @cached_property
    def _claims(self) -> list[_Claim]:
        claims = []
        for run in all_runs(self._run.runs_dir):
            with suppress(OSError, RecordError, IndexError, ValueError):
                recent = os.path.getmtime(run.manifest_file) >= self._since_s
                if run.id != self._run.id and (recent or os.path.exists(run.lock_file)):
                    claims.append(_claim(run, run.read_manifest()))
        return claims


def _claim(run: RunFolder, manifest: Manifest) -> _Claim:
    attempt, cwd = manifest.attempts[-1], os.path.realpath(manifest.cwd)
    places = [*mentioned_paths(attempt.command, cwd), *manifest.search.watch]
    places += (os.path.dirname(run.resolve(c.path)) for c in manifest.checkpoints)
    until_s = float("inf")
    if attempt.ended_at:
        until_s = clock.epoch_s(attempt.ended_at)
    elif attempt.supervisor and liveness(run, attempt.supervisor) == "dead":
        until_s = os.path.getmtime(run.status_file)
    from_s = clock.epoch_s(attempt.started_at)
    return _Claim(cwd, list(filter(os.path.exists, places)), _pid(manifest), from_s, until_s)


def _pid(manifest: Manifest) -> int | None:
    supervisor = manifest.attempts[-1].supervisor
    process = supervisor.process if supervisor else None
    return process.pid if process and procfs.running(process.pid, process.start_ticks) else None
