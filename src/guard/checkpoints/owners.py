"""Which run wrote a checkpoint, and which run's checkpoint it overwrote."""

import os
from array import array
from collections.abc import Iterable

from guard.checkpoints.grouping import CheckpointKey, DiskState
from guard.checkpoints.names import is_checkpoint_folder
from guard.command.places import named_by_processes, named_places
from guard.core import jsonio
from guard.core.clock import epoch_ns
from guard.core.paths import within
from guard.runs import checkpoints, markers
from guard.runs.lookup import all_runs
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.watch.ownership import (
    Attribution,
    ManifestOutline,
    Owner,
    Ownership,
    RunPlaces,
    file_version,
)

_MAX_REMEMBERED_WRITERS = 4096


class CheckpointOwners:
    """`Ownership` for checkpoints. It remembers who had a file open, as a save is soon closed."""

    def __init__(self, run: RunFolder, places: RunPlaces, since_ns: int) -> None:
        self.places = places
        self._run = run
        self._ownership = Ownership(run, places, since_ns, named_by=_named_by, closeness=_closeness)
        self._writers: dict[int, Owner] = {}  # by inode, which a draft keeps when it is renamed
        self._other_runs: list[RunFolder] = []
        self._path_hashes: dict[str, tuple[tuple[int, int], array[int]]] = {}  # by run id

    def note_writer(self, inode: int, writer: Owner) -> None:
        self._writers[inode] = writer
        if len(self._writers) > _MAX_REMEMBERED_WRITERS:
            del self._writers[next(iter(self._writers))]

    def forget_writers(self, inodes: Iterable[int]) -> None:
        """Call once a save is over, since any run may write its files next."""
        for inode in inodes:
            self._writers.pop(inode, None)

    def refresh(self) -> None:
        """Catch up with the other runs, the places that they name and the files they have open."""
        self._other_runs = [run for run in all_runs(self._run.runs_dir) if run.id != self._run.id]
        self._ownership.refresh(self._other_runs)
        for other in self._ownership.others.values():
            other.places.named.update(named_by_processes(other.pids[1:], is_checkpoint_folder))
        for inode in self._ownership.open_elsewhere.values():
            self.note_writer(inode, "other")

    def is_open_elsewhere(self, path: str) -> bool:
        return path in self._ownership.open_elsewhere

    def attribute(self, key: CheckpointKey, on_disk: DiskState) -> Attribution:
        """Whose checkpoint this is."""
        seen = set(map(self._writers.get, on_disk.inodes))
        writer: Owner | None = "run" if "run" in seen else "other" if "other" in seen else None
        owner = self._ownership.owner(key.path, on_disk.saved_ns, writer)
        return Attribution(owner, "open" if writer == "run" else None)

    def overwritten_run(self, paths: set[str], modified_ns: int) -> str | None:
        """The id of the newest other run that had a checkpoint at any of these paths."""
        if all(map(self._ownership.is_in_output, paths)):
            return None
        for run in reversed(self._other_runs):
            hashes = self._path_hashes_of(run)
            if not any(hash(path) in hashes for path in paths):
                continue
            if os.path.exists(run.path / markers.PENDING_BACKUP):
                return None  # what was there is in the store, and will be restored
            for theirs in checkpoints.read_checkpoints(run):
                # A live run may have seen the overwrite already, and marked its version as gone.
                was_present = theirs.present or run.id in self._ownership.others
                is_earlier = epoch_ns(theirs.written_at) + 10**6 <= modified_ns
                if was_present and is_earlier and paths.intersection(_owned_paths(run, theirs)):
                    return run.id
        return None

    def _path_hashes_of(self, run: RunFolder) -> "array[int]":
        """Hashes of the paths in a run's ledger, which take far less memory than the paths."""
        version = file_version(f"{run.path}/checkpoints.jsonl")
        if run.id not in self._path_hashes or self._path_hashes[run.id][0] != version:
            lines = jsonio.read_lines(run.checkpoints_file, Checkpoint)
            try:
                hashes = {hash(path) for line in lines for path in _owned_paths(run, line)}
            except OSError:
                hashes = set()  # another user's run
            self._path_hashes[run.id] = version, array("q", hashes)
        return self._path_hashes[run.id][1]


def _named_by(run: RunFolder, outline: ManifestOutline) -> list[str]:
    named = named_places(outline.attempts[-1].command, outline.cwd, is_checkpoint_folder)
    return [*named, *map(os.path.realpath, [str(run.output_dir), *outline.search.watch])]


def _closeness(path: str, places: RunPlaces) -> int:
    """The length of the longest named place that contains `path`; 0 if none does."""
    return max((len(place) for place in places.named if within(path, place)), default=0)


def _owned_paths(run: RunFolder, checkpoint: Checkpoint) -> list[str]:
    if checkpoint.owner != "run":
        return []
    return [os.path.join(run.path, path) for path in checkpoints.file_hashes(checkpoint)]
