"""Whose a checkpoint is, when other runs share the working directory."""

import os
from array import array
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from guard.checkpoints import arguments
from guard.checkpoints.names import within
from guard.checkpoints.units import Snapshot, location, member_path
from guard.checkpoints.window import to_ns
from guard.checkpoints.writing import open_for_writing
from guard.core import jsonio, procfs
from guard.runs import ledger, notes
from guard.runs.folder import RecordError, RunFolder
from guard.runs.liveness import liveness
from guard.runs.lookup import all_runs
from guard.runs.records import Attempt, Checkpoint, Search

Owner = Literal["run", "unknown", "other"]

_MOST_OPENED = 4096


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


class Owners:
    def __init__(self, run: RunFolder, named: Iterable[str], since_ns: int) -> None:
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
        if len(self._opened) > _MOST_OPENED:
            del self._opened[next(iter(self._opened))]

    def forget(self, snapshot: Snapshot) -> None:
        """A save is over: the next to use its files may be anyone."""
        for file in snapshot.files.values():
            self._opened.pop(file.inode, None)

    def refresh(self) -> None:
        """Catch up with the other runs, and with what they have open."""
        self._others = [run for run in all_runs(self._run.runs_dir) if run.id != self._run.id]
        for run in self._others:
            version = _version(f"{run.path}/manifest.json")
            if self._manifests.get(run.id) != version:
                self._manifests[run.id] = version
                self._rivals.pop(run.id, None)
                if (rival := _rival(run)) and rival.spans_ns[-1][1] >= self._since_ns:
                    self._rivals[run.id] = rival
        self.open_elsewhere = set()
        for rival in self._rivals.values():
            if rival.pid is not None and not procfs.running(rival.pid):
                del self._manifests[rival.run.id]  # read it again, to learn when it died
            elif rival.pid is not None:
                tree = procfs.descendants(rival.pid)
                rival.named.update(arguments.named_by(tree[1:]))
                for path, found in open_for_writing(tree):
                    self.open_elsewhere.add(path)
                    self.note_open(found.st_ino, "other")

    def owner(self, unit: str, snapshot: Snapshot) -> Owner:
        path = location(unit)
        openers = {self._opened.get(file.inode) for file in snapshot.files.values()}
        if "run" in openers or within(path, self._output):
            return "run"
        if "other" in openers:
            return "other"
        rivals = [
            rival
            for rival in self._rivals.values()
            if any(start <= snapshot.saved_ns <= end for start, end in rival.spans_ns)
            and _closeness(path, [*rival.guessed, *rival.named])
        ]
        if not rivals:
            return "run"
        ours = _closeness(path, self.named)
        theirs = max(_closeness(path, rival.named) for rival in rivals)
        return "run" if ours > theirs else "other" if theirs > ours else "unknown"

    def overwritten(self, unit: str, snapshot: Snapshot) -> str | None:
        """The id of the newest other run that had a checkpoint where this one now is."""
        if within(location(unit), self._output):
            return None
        paths = {member_path(unit, name) for name in snapshot.files}
        for run in reversed(self._others):
            claims = self._claims_of(run)
            if not any(hash(path) in claims for path in paths):
                continue
            if os.path.exists(run.path / notes.PUT_BACK):
                return None  # what was there is in the store, and will be put back
            for theirs in ledger.read_checkpoints(run):
                # A live run may have seen the overwrite already, and marked its version as gone.
                held = theirs.present or run.id in self._rivals
                earlier = to_ns(theirs.written_at) + 10**6 <= snapshot.modified_ns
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


def _rival(run: RunFolder) -> _Rival | None:
    try:
        outline = run.read_manifest_as(_Outline)
        last = outline.attempts[-1]
        live = not last.ended_at and last.supervisor and liveness(run, last.supervisor)
        open_end = _version(str(run.status_file))[0] if live == "dead" else float("inf")
        spans_ns = [
            (to_ns(a.started_at), to_ns(a.ended_at) if a.ended_at else open_end)
            for a in outline.attempts
        ]
    except (RecordError, IndexError, ValueError):
        return None
    cwd = os.path.realpath(outline.cwd)
    named = {*arguments.named_places(last.command, cwd), os.path.realpath(run.output_dir)}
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
    return [os.path.join(run.path, path) for path in ledger.file_hashes(checkpoint)]


def _version(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:
        return 0, 0
    return found.st_mtime_ns, found.st_size
