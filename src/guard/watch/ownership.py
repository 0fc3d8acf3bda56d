"""Which run wrote a file, going by where it lies and by which other runs were live near it.

What the kernel showed (writes.py) is better evidence, so callers try that first.
"""

import math
import os
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, field

from guard.core import procfs
from guard.core.clock import epoch_ns
from guard.core.paths import within, without_numbers
from guard.runs.records import Attempt, Evidence, Search
from guard.runs.run import RecordError, RunFolder, attached_pid, liveness
from guard.watch.changes import FileVersion, file_version
from guard.watch.open_files import open_for_writing

Owner = Literal["run", "unknown", "other"]


class Attribution(NamedTuple):
    """Whose a file is and, if it is this run's, what shows that."""

    owner: Owner
    evidence: Evidence | None = None


class _FileName(Struct):
    path: str


class _CheckpointPath(Struct):
    path: str
    owner: str = "run"
    evidence: str | None = None
    entry: str | None = None
    files: list[_FileName] | None = None

    @property
    def paths(self) -> list[str]:
        """Its path or, if it is files that lie side by side, each of theirs."""
        return [f"{self.path}/{f.path}" for f in self.files or ()] if self.entry else [self.path]


class ManifestOutline(Struct):
    """The fields of a manifest that say where and when its run wrote."""

    cwd: str
    search: Search = field(default_factory=Search)
    attempts: list[Attempt] = []
    checkpoints: list[_CheckpointPath] = []


class RunPlaces(Struct):
    """Where a run may write, as real paths."""

    cwd: str
    named: set[str]  # by its arguments, its settings or its checkpoints
    series: set[str] = set()  # the paths of its saves, with each number in them blanked


class OtherRun(Struct):
    """Another run that was live at some time during this attempt."""

    places: RunPlaces
    spans_ns: list[tuple[int, float]]  # the start and end of each attempt
    supervisor_pid: int | None  # while it is alive on this host
    attempt: Attempt  # its last
    pids: list[int] = []  # the supervisor, then the run's other processes, at the last refresh


class Ownership:
    """Tells this run's files from those of the other runs in its runs folder.

    The caller supplies what depends on the kind of file: `named_by` gives the places that another
    run names, and `closeness` scores how well a run's places explain a path (0 for not at all).
    """

    def __init__(
        self,
        run: RunFolder,
        places: RunPlaces,
        since_ns: int,
        *,
        named_by: Callable[[RunFolder, ManifestOutline], Iterable[str]],
        closeness: Callable[[str, RunPlaces], int],
    ) -> None:
        self._run = run
        self._output = os.path.realpath(run.output_dir)
        self._places = places
        self._since_ns = since_ns
        self._named_by = named_by
        self._closeness = closeness
        self._manifest_versions: dict[str, FileVersion] = {}  # by run id
        self.others: dict[str, OtherRun] = {}  # by run id
        self.open_elsewhere: dict[str, int] = {}  # inodes by path, of what the others are writing

    def refresh(self, runs: Iterable[RunFolder]) -> None:
        """Read those of `runs` whose manifests have changed, and see what the live ones write."""
        for run in runs:
            version = file_version(f"{run.path}/manifest.json")
            if run.id != self._run.id and self._manifest_versions.get(run.id) != version:
                self._manifest_versions[run.id] = version
                self.others.pop(run.id, None)
                if other := self._read_other(run):
                    self.others[run.id] = other
        self.open_elsewhere = {}
        for run_id, other in list(self.others.items()):
            other.pids = []
            if other.supervisor_pid is None:
                continue
            if not procfs.running(other.supervisor_pid):
                del self._manifest_versions[run_id]  # read it again, to learn when it died
                continue
            other.pids = run_pids(other.attempt)
            if os.getpid() in other.pids[1:]:  # this run is part of that one, and so no rival
                del self.others[run_id]
            else:
                self.open_elsewhere |= {p: f.st_ino for p, f in open_for_writing(other.pids)}

    def is_in_output(self, path: str) -> bool:
        """Whether the file is in this run's output folder, and so is its own in any case."""
        return within(path, self._output)

    def owner(self, path: str, written_ns: int, writer: Owner | None) -> Owner:
        """Whose file this is. `writer` is whoever the caller has seen writing it, if anyone."""
        if self.is_in_output(path):
            return "run"
        return writer or self.owner_by_place(path, self.rivals(path, written_ns))

    def rivals(self, path: str, written_ns: int) -> list[RunPlaces]:
        """The places of each other run that was live at that time, and may write to `path`."""
        return [
            other.places
            for other in self.others.values()
            if any(start <= written_ns <= end for start, end in other.spans_ns)
            and (within(path, other.places.cwd) or self._closeness(path, other.places))
        ]

    def owner_by_place(self, path: str, rivals: list[RunPlaces]) -> Owner:
        """The run whose places explain the path best; this one, if it has no rival."""
        if not rivals:
            return "run"
        ours = self._closeness(path, self._places)
        theirs = max(self._closeness(path, places) for places in rivals)
        return "run" if ours > theirs else "other" if theirs > ours else "unknown"

    def _read_other(self, run: RunFolder) -> OtherRun | None:
        """None if the run ended before this attempt began, or its manifest cannot be read."""
        try:
            outline = run.read_manifest_as(ManifestOutline)
            last = outline.attempts[-1]
            live = not last.ended_at and last.supervisor and liveness(run, last.supervisor)
            open_end_ns = file_version(str(run.status_file))[0] if live == "dead" else math.inf
            spans_ns = [
                (epoch_ns(a.started_at), epoch_ns(a.ended_at) if a.ended_at else open_end_ns)
                for a in outline.attempts
            ]
        except (RecordError, IndexError, ValueError):
            return None
        if spans_ns[-1][1] < self._since_ns:
            return None
        outline.cwd = os.path.realpath(outline.cwd)
        saved = (c for c in outline.checkpoints if shows_series(c.owner, c.evidence))
        series = {series_of(run.absolute(path)) for c in saved for path in c.paths}
        places = RunPlaces(outline.cwd, set(self._named_by(run, outline)), series)
        return OtherRun(places, spans_ns, supervisor_pid(last) if live == "alive" else None, last)


def series_of(path: str) -> str:
    """What the paths of successive saves share: out/ckpt_100.pt and out/ckpt_200.pt have one.

    Only the last two parts lose their numbers, as in step_100/model.pt.
    """
    above, *last = path.rsplit("/", 2)
    return "/".join([above, *map(without_numbers, last)])


def shows_series(owner: str, evidence: str | None) -> bool:
    """Whether a recorded checkpoint is evidence that the next of its series is the same run's."""
    return owner == "run" and evidence != "guess"


def supervisor_pid(attempt: Attempt) -> int | None:
    """The pid of the attempt's supervisor, if that is running on this host."""
    process = attempt.supervisor.process if attempt.supervisor else None
    return process.pid if process and procfs.running(process.pid, process.start_ticks) else None


def run_pids(attempt: Attempt) -> list[int]:
    """A live attempt's supervisor, and then guard's other processes and the tree."""
    return procfs.descendants(*filter(None, [supervisor_pid(attempt), attached_pid(attempt)]))
