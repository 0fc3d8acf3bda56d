"""The copy of its parent's checkpoint that a run starts from, in its `inputs/checkpoint/`."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import jsonio, permissions
from guard.core.atomic import replacing, write_atomic
from guard.core.errors import GuardError
from guard.core.progress import OnProgress
from guard.core.units import MIB, format_size
from guard.launch.backup import least_free_disk_bytes
from guard.launch.restore import date_as_written, restore_to, scratch_folder
from guard.runs.checkpoints import file_hashes
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.supervisor.job import Job
from guard.supervisor.session import Session

FOLDER = Path("inputs/checkpoint")
_RECORD = "inputs/checkpoint.json"


class StartingPoint(NamedTuple):
    """Another run's checkpoint, for a new run to start from."""

    run: RunFolder
    checkpoint: Checkpoint
    to_output: bool = False  # also copy it to output/, for a script that looks there
    announcement: str | None = None  # what to tell the user as the run starts


def path_of_copy(checkpoint: Checkpoint) -> Path:
    """The path that the new run's script is given, relative to that run's folder."""
    return _place_in(FOLDER, checkpoint) / (checkpoint.entry or "")


def _place_in(folder: Path, checkpoint: Checkpoint) -> Path:
    """The `path` of a copy in `folder`. Files that were saved side by side lie directly in it."""
    return folder if checkpoint.entry else folder / os.path.basename(checkpoint.path)


@contextmanager
def copied(session: Session, start: StartingPoint, job: Job) -> Iterator[None]:
    """Give a copy of the checkpoint to the first run that the session starts in the block.

    It is made before that run's folder is, so that no command sees a run without a manifest.
    """
    parent, checkpoint = start.run, start.checkpoint
    folders = [FOLDER, Path("output")] if start.to_output else [FOLDER]
    needed_bytes = (checkpoint.size_bytes or 0) * len(folders)
    free_bytes = shutil.disk_usage(parent.path).free - least_free_disk_bytes(job)
    if needed_bytes > free_bytes:
        raise GuardError(
            f"a copy of the checkpoint needs {format_size(needed_bytes)}, and {parent.runs_dir} "
            f"has {format_size(max(0, free_bytes))} to spare; see --min-disk"
        )
    with scratch_folder(parent) as scratch:
        with session.progress() as on_progress:
            for folder in folders:
                copy_into(parent, checkpoint, scratch / folder, on_progress)
        copies = [copy for folder in folders for copy in (scratch / folder).iterdir()]

        def move_into(run: RunFolder) -> None:
            if not copies:
                return
            for copy in copies:
                place = run.path / copy.relative_to(scratch)
                place.parent.mkdir(parents=True, exist_ok=True)
                copy.rename(place)
            copies.clear()
            record = replace(checkpoint, path=str(_place_in(FOLDER, checkpoint)), present=True)
            write_atomic(run.resolve(_RECORD), jsonio.encode(record, pretty=True))

        with session.before_each_child(move_into):
            yield


def starting_copy(run: RunFolder) -> Checkpoint | None:
    """The record of the copy that this run started from, if it started from one."""
    try:
        return jsonio.decode(run.resolve(_RECORD).read_bytes(), Checkpoint)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise GuardError(f"{run.resolve(_RECORD)} is damaged: {error}") from None


def copy_into(
    run: RunFolder, checkpoint: Checkpoint, folder: Path, on_progress: OnProgress
) -> None:
    """Copy the recorded bytes, from the store if need be. Raises UnavailableError."""
    original, copy = run.resolve(checkpoint.path), _place_in(folder, checkpoint)
    done_bytes = 0
    try:
        for path, sha256 in file_hashes(checkpoint).items():
            source, digest = run.resolve(path), hashlib.sha256()
            target = copy / source.relative_to(original)
            target.parent.mkdir(parents=True, exist_ok=True)
            mode = permissions.for_copy(source, run.runs_dir) or permissions.DEFAULT
            # Hashed as it is copied, because a live run may overwrite it at any moment.
            with source.open("rb") as file, replacing(target, mode=mode) as out:
                while chunk := file.read(MIB):
                    digest.update(chunk)
                    done_bytes += out.write(chunk)
                    on_progress(f"copying {original.name}", done_bytes, checkpoint.size_bytes or 0)
                if digest.hexdigest() != sha256:
                    raise FileNotFoundError
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        restore_to(run, checkpoint, copy, on_progress)
    date_as_written(copy, checkpoint)
