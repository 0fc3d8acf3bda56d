"""Which run wrote a checkpoint, on what evidence, and which run's checkpoint it overwrote.

The evidence, strongest first:

- "agent": the agent saw one of the run's trainers save it.
- "open": the run's tree had the file open for writing.
- "bytes": the tree wrote about the file's size while the file was written.
- "folder": it lies in a folder that this run names more closely than any other live run.
- "name": the command names it, or it continues a series of this run's saves.
- "guess": it is new and nearby, and no other run was live there.

Against all but the first two stands a tree that wrote far too little. Yet some runs save through
processes outside their trees, as with docker or srun, so such a file is still guessed to be the
run's until the tree is seen to save by itself.
"""

import math
import os
import time
from array import array
from contextlib import suppress
from functools import cached_property

from guard.checkpoints.grouping import CheckpointKey, DiskState
from guard.checkpoints.names import is_checkpoint_folder, is_part_of_a_save
from guard.checkpoints.reported_saves import ReportedSaves
from guard.command.places import mentioned_paths, named_by_processes, named_places
from guard.core import jsonio, procfs
from guard.core.clock import epoch_ns
from guard.core.paths import within
from guard.runs import checkpoints, markers
from guard.runs.copies import is_copy
from guard.runs.good import is_own
from guard.runs.lookup import all_runs
from guard.runs.records import Checkpoint, Evidence, Manifest
from guard.runs.run import RunFolder
from guard.watch.changes import FileVersion, file_version
from guard.watch.ownership import (
    Attribution,
    ManifestOutline,
    Ownership,
    RunPlaces,
    series_of,
    shows_series,
)
from guard.watch.writes import OpenHistory, TreeWrites

_OTHERS, _UNKNOWN = Attribution("other"), Attribution("unknown")


class CheckpointOwners:
    """Attributes an attempt's saves. `alive_until_ns` is its last sign of life, if it is lost."""

    def __init__(
        self,
        run: RunFolder,
        manifest: Manifest,
        places: RunPlaces,
        writes: TreeWrites,
        since_ns: int,
        alive_until_ns: float = math.inf,
    ) -> None:
        self.places = places
        self.reported = ReportedSaves(run, manifest)
        self._run, self._writes = run, writes
        self._since_ns, self._alive_until_ns = since_ns, alive_until_ns
        self._patterns = manifest.search.globs
        self._mentioned = set(mentioned_paths(manifest.attempts[-1].command, places.cwd))
        self._ownership = Ownership(run, places, since_ns, named_by=_named_by, closeness=_closeness)
        self._open_elsewhere = OpenHistory()
        self._tree_saves = False  # the tree has been seen to write checkpoints itself
        self._other_runs: list[RunFolder] = []
        self._path_hashes: dict[str, tuple[FileVersion, array[int]]] = {}  # by run id

    def learn(self, checkpoint: Checkpoint) -> None:
        """Take note of one of this run's recorded checkpoints, of any attempt."""
        self._tree_saves |= checkpoint.evidence in ("agent", "open", "bytes")
        if shows_series(checkpoint.owner, checkpoint.evidence):
            paths = checkpoints.loose_paths(checkpoint)
            self.places.series.update(series_of(self._run.absolute(path)) for path in paths)

    def disown(self, on_disk: DiskState) -> None:
        """Remember a file that is not the run's, for a later tracker that lacks the evidence."""
        with suppress(OSError), open(self._run.path / markers.DISOWNED, "a") as file:
            print(_identity(on_disk), file=file)

    @cached_property
    def _disowned_earlier(self) -> set[str]:
        try:
            return set((self._run.path / markers.DISOWNED).read_text(errors="replace").split())
        except OSError:
            return set()

    def refresh(self) -> None:
        """Catch up with the other runs, the places that they name and the files they have open."""
        self._other_runs = [run for run in all_runs(self._run.runs_dir) if run.id != self._run.id]
        self._ownership.refresh(self._other_runs)
        for other in self._ownership.others.values():
            if other.pids:  # the supervisor's children are guard's keeper and workers
                tree = set(other.pids[1:]) - set(procfs.children(other.pids[0]))
                other.places.named.update(named_by_processes(tree, is_checkpoint_folder))
        # Not all their files: a deleted one's inode may go to this run's next save.
        open_files = self._ownership.open_elsewhere.items()
        saves = (inode for path, inode in open_files if is_part_of_a_save(path, self._patterns))
        self._open_elsewhere.update(saves, time.time_ns())

    def is_open_elsewhere(self, path: str) -> bool:
        return path in self._ownership.open_elsewhere

    def attribute(self, key: CheckpointKey, on_disk: DiskState) -> Attribution:
        """Whose checkpoint this is. The answer may improve after another poll of the tree."""
        if _identity(on_disk) in self._disowned_earlier:
            return _OTHERS
        if self.reported.find(key, on_disk):
            self._tree_saves = True
            self._note_new_files(key, on_disk)
            return Attribution("run", "agent")
        if on_disk.saved_ns > min(self._alive_until_ns, self._writes.ended_ns):
            return _UNKNOWN
        rivals = self._ownership.rivals(key.path, on_disk.saved_ns)
        new = {n: f for n, f in on_disk.files.items() if f.modified_ns >= self._since_ns}
        if not any(file.size_bytes for file in new.values()):
            return self._by_place(key.path, rivals)
        self._note_new_files(key, on_disk)
        # Whoever wrote the last of its large files made this version.
        least_bytes = max(file.size_bytes for file in new.values()) / 10
        large = (name for name, file in new.items() if file.size_bytes >= least_bytes)
        name = max(large, key=lambda name: new[name].modified_ns)
        inode, _, modified_ns = new[name]
        if is_copy(key.file_path(name), modified_ns):
            return _OTHERS
        was_open = self._writes.open_history.had_open(inode, modified_ns)
        fit = None if was_open else self._writes.fit(inode, has_rival=bool(rivals))
        if was_open or fit == "exact":
            self._tree_saves = True
            return Attribution("run", "open" if was_open else "bytes")
        if self._open_elsewhere.had_open(inode, modified_ns):
            return _OTHERS
        by_place = self._by_place(key.path, rivals)
        if fit != "short":
            self._tree_saves |= fit == "enough" and by_place.owner == "run"
            return by_place
        if not self._tree_saves:
            return Attribution("run", "guess") if by_place.owner == "run" else _OTHERS
        return _OTHERS if rivals else _UNKNOWN

    def _note_new_files(self, key: CheckpointKey, on_disk: DiskState) -> None:
        for name, file in on_disk.files.items():
            if file.modified_ns >= self._since_ns:
                path = key.file_path(name)
                self._writes.note_file(path, file.inode, file.modified_ns, file.size_bytes)

    def _by_place(self, path: str, rivals: list[RunPlaces]) -> Attribution:
        if self._ownership.is_in_output(path):
            return Attribution("run", "folder")
        owner = self._ownership.owner_by_place(path, rivals)
        return Attribution(owner, self._evidence_in(path) if owner == "run" else None)

    def _evidence_in(self, path: str) -> Evidence:
        if any(within(path, place) for place in self.places.named):
            return "folder"
        is_named = path in self._mentioned or series_of(path) in self.places.series
        return "name" if is_named else "guess"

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


def _identity(on_disk: DiskState) -> str:
    inode = min((file.inode for file in on_disk.files.values()), default=0)
    return f"{inode}-{on_disk.saved_ns}"


def _named_by(run: RunFolder, outline: ManifestOutline) -> list[str]:
    named = named_places(outline.attempts[-1].command, outline.cwd, is_checkpoint_folder)
    return [*named, *map(os.path.realpath, [str(run.output_dir), *outline.search.watch])]


def _closeness(path: str, places: RunPlaces) -> int:
    """Twice the length of the longest named place that contains `path`, and 1 for its series."""
    named = max((len(place) for place in places.named if within(path, place)), default=0)
    return 2 * named + (series_of(path) in places.series)


def _owned_paths(run: RunFolder, checkpoint: Checkpoint) -> list[str]:
    if not is_own(checkpoint):
        return []
    return [run.absolute(path) for path in checkpoints.file_hashes(checkpoint)]
