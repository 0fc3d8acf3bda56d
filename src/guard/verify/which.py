"""Finds the runs that recorded a file or folder, by its hash, for `guard which`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from guard.core.progress import OnProgress
from guard.launch.selection import is_pruned
from guard.runs.checkpoints import file_hashes, recorded_checkpoints
from guard.runs.good import is_guess, is_own
from guard.runs.lookup import all_runs
from guard.runs.records import Checkpoint, CheckpointState
from guard.runs.run import RecordError, RunFolder
from guard.supervisor.recovery import read_with_all_saves
from guard.verify.sides import hash_checkpoint


class FileOrigin(Struct, kw_only=True):
    """A run and step that wrote the file. Its fields are the JSON of `guard which`."""

    run_id: str
    step: int | None = None
    epoch: int | None = None
    path: str  # where the run wrote it
    state: CheckpointState | None = None
    finite: bool | None = None
    written_at: str | None = None
    owner_known: bool = True
    owner_guessed: bool = False
    pruned: bool = False  # the run's own copy has been deleted


class OriginSearch(NamedTuple):
    origins: list[FileOrigin]
    problems: list[str]  # why some runs could not be searched


def find_origins(runs_dir: Path, path: Path, on_progress: OnProgress) -> OriginSearch:
    hashes = {file.sha256 for file in hash_checkpoint(path, on_progress).values()}
    search = OriginSearch([], [])
    for run in all_runs(runs_dir):
        # Parsing every record would take seconds among thousands of runs.
        if _mentions(run, hashes):
            try:
                search.origins.extend(_origins_in(run, hashes, is_folder=path.is_dir()))
            except RecordError as error:
                search.problems.append(str(error))
    return search


def _mentions(run: RunFolder, hashes: set[str]) -> bool:
    """Whether one of the hashes occurs anywhere in the text of the run's records."""
    for file in (run.checkpoints_file, run.manifest_file):
        with suppress(OSError):
            text = file.read_bytes()
            if any(sha256.encode() in text for sha256 in hashes):
                return True
    return False


def _origins_in(run: RunFolder, hashes: set[str], *, is_folder: bool) -> Iterator[FileOrigin]:
    """The run's matches. A folder must hold all of a checkpoint's files; a file may be any one."""
    listed: set[str] = set()
    manifest = read_with_all_saves(run)
    for checkpoint in filter(None, [*recorded_checkpoints(run, manifest), manifest.snapshot]):
        files = file_hashes(checkpoint)
        listed.update(files)
        matching = [path for path, sha256 in files.items() if sha256 in hashes]
        if matching and (not is_folder or len(matching) == len(files)):
            yield _origin(run, checkpoint, checkpoint.path if is_folder else matching[0])
    # A tokenizer.json among a run's results says nothing of who made a folder that has it too.
    results = {} if is_folder else manifest.result_hashes
    for path, sha256 in (manifest.artifact_hashes | results).items():
        if sha256 in hashes and path not in listed:
            yield FileOrigin(run_id=run.id, path=os.fspath(run.resolve(path)))


def _origin(run: RunFolder, checkpoint: Checkpoint, path: str) -> FileOrigin:
    return FileOrigin(
        run_id=run.id,
        step=checkpoint.step,
        epoch=checkpoint.epoch,
        path=os.fspath(run.resolve(path)),
        state=checkpoint.state,
        finite=checkpoint.finite,
        written_at=checkpoint.written_at,
        owner_known=is_own(checkpoint),
        owner_guessed=is_guess(checkpoint),
        pruned=is_pruned(run, checkpoint),
    )
