"""What is compared: a run, a plain folder or a lone checkpoint, each in the same terms."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from guard.checkpoints.hashing import Changed, hash_file, hash_files
from guard.core.errors import GuardError
from guard.formats.inspection import inspect_file
from guard.runs.folder import RunFolder
from guard.runs.records import Checkpoint, Manifest
from guard.store import NotStoredError, Store
from guard.workflows.selection import OnProgress


class File(NamedTuple):
    path: Path
    sha256: str


@dataclass
class Saved:
    """One version of a checkpoint."""

    path: Path
    step: int | None
    files: dict[str, File]  # by name within it; a lone file's is ""
    beside_weights: bool = False  # such as training_args.bin: it has no tensors, and others do


@dataclass
class Subject:
    label: str
    checkpoints: list[Saved]  # oldest first
    inputs: dict[str, object] = field(default_factory=dict)  # by dotted name
    fields: dict[str, bool] = field(default_factory=dict)  # the inputs' roots: does each count?
    metrics: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lone: bool = False  # one checkpoint was named, to be compared whatever its step
    ends_unread: bool = False  # its last save is torn, missed or of unknown owner
    run: RunFolder | None = None
    manifest: Manifest | None = None
    hashes_now: dict[Path, str | None] = field(default_factory=dict)  # of the files read so far

    def open(self, file: File) -> BinaryIO | None:
        """The very bytes that were recorded, from the disk or else the store."""
        if file.path not in self.hashes_now:
            try:
                self.hashes_now[file.path] = hash_file(file.path)
            except (Changed, OSError):
                self.hashes_now[file.path] = None
        if self.hashes_now[file.path] == file.sha256:
            return file.path.open("rb")
        try:
            return Store(self.run.runs_dir).open(file.sha256) if self.run else None
        except NotStoredError:
            return None


def saved(run: RunFolder, checkpoint: Checkpoint) -> Saved:
    path = run.resolve(checkpoint.path)
    files = {"": File(path, checkpoint.sha256 or "")}
    if checkpoint.files is not None:
        files = {file.path: File(path / file.path, file.sha256) for file in checkpoint.files}
    return Saved(path, checkpoint.step, files)


def files_under(path: Path) -> dict[str, Path]:
    """A folder's files by their names within it, or a lone file by the name ""."""
    if not path.is_dir():
        return {"": path}
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return {str(file.relative_to(path)): file for file in sorted(found) if file.is_file()}


def hashed(path: Path, on_progress: OnProgress) -> dict[str, File]:
    """The files of a checkpoint that no record describes."""
    paths = files_under(path)
    if not paths:
        raise GuardError(f"{path} is an empty folder")
    done_bytes, total_bytes = 0, sum(file.stat().st_size for file in paths.values())

    def advance(count: int) -> None:
        nonlocal done_bytes
        done_bytes += count
        on_progress(f"Hashing {path.name}", done_bytes, total_bytes)

    hashes, files = hash_files(paths.values(), advance), {}
    for name, file in paths.items():
        outcome = hashes[file]
        if not isinstance(outcome, str):
            raise outcome if isinstance(outcome, OSError) else GuardError(str(outcome))
        files[name] = File(file, outcome)
    return files


def of_path(path: Path, on_progress: OnProgress) -> Subject:
    files = hashed(path.absolute(), on_progress)
    step = inspect_file(path).step if "" in files else None
    checkpoint = Saved(path.absolute(), step, files)
    return Subject(str(path), [checkpoint], lone=True, hashes_now=dict(files.values()))
