"""Whether a log is this run's, when other runs are writing in the same places."""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

from guard.core import clock, procfs
from guard.metrics.places import holds, mentioned
from guard.runs.folder import RecordError, RunFolder
from guard.runs.liveness import liveness
from guard.runs.lookup import all_runs
from guard.runs.records import Manifest

Owner = Literal["run", "other", "unknown"]

_WRITER_PID = re.compile(r"\.tfevents\.\d+\..*?\.(\d+)\.\d+(?:\.v2)?$")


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

    def owner(self, path: str, modified_s: float) -> Owner:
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
    places = [*mentioned(attempt.command, cwd), *manifest.search.watch]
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
