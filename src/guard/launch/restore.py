"""Restoring a checkpoint from the store, and moving checkpoints, with the record kept in step.

Nothing of the user's is deleted or overwritten here: what is in the way is renamed.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints.names import final_name, is_checkpoint_folder
from guard.core import procfs
from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress, no_progress
from guard.launch.selection import UnavailableError, is_stored
from guard.runs.checkpoints import (
    differing_files,
    files_of,
    read_checkpoints,
    recorded_checkpoints,
)
from guard.runs.copies import mark_as_copy
from guard.runs.good import is_whole
from guard.runs.lookup import all_runs
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.store import Store
from guard.store.files import stale_drafts

SET_ASIDE = "set-aside"  # in a run's folder: what was in the way of its resume


@contextmanager
def materialized(
    run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress = no_progress
) -> Iterator[Path]:
    """Yield a file or folder with the recorded bytes, to be read and not changed.

    It is the run's own if that still has them, and otherwise a copy from the store, which goes
    when the block ends. Raises UnavailableError.
    """
    if not differing_files(run, checkpoint, on_progress):
        yield run.resolve(checkpoint.path)
        return
    with scratch_folder(run) as scratch:
        yield restore_into(run, checkpoint, scratch, on_progress)


@contextmanager
def scratch_folder(run: RunFolder) -> Iterator[Path]:
    """A place for copies, on the run's disk. What a killed guard left in one is removed."""
    for leftover in run.path.glob(".scratch-[0-9]*-*"):
        if not procfs.running(int(leftover.name.split("-")[1])):
            shutil.rmtree(leftover, ignore_errors=True)
    scratch = run.path / f".scratch-{os.getpid()}-{os.urandom(4).hex()}"
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def restore_into(
    run: RunFolder, checkpoint: Checkpoint, folder: Path, on_progress: OnProgress = no_progress
) -> Path:
    """Write the store's copy into `folder`, under its own name. Raises UnavailableError."""
    path = folder / os.path.basename(checkpoint.path)
    restore_to(run, checkpoint, path, on_progress)
    return path


def restore_to(run: RunFolder, checkpoint: Checkpoint, path: Path, on_progress: OnProgress) -> None:
    """Write the store's copy as `path`. Raises UnavailableError."""
    if not is_stored(run, checkpoint):
        raise UnavailableError(run, checkpoint)
    Store(run.runs_dir).restore(run, checkpoint, path, on_progress=on_progress)


def restore(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> Iterator[str]:
    """Put the recorded bytes where the run wrote them. Yields a message for each thing moved.

    Raises GuardError if they cannot be had.
    """
    path_on_disk = run.resolve(checkpoint.path)
    if differing := differing_files(run, checkpoint, on_progress):
        if not is_stored(run, checkpoint):
            raise UnavailableError(run, checkpoint)
        for folder in {path.parent for path in differing}:
            for draft in stale_drafts(folder):
                draft.unlink(missing_ok=True)
        if any(map(os.path.lexists, differing)):
            yield set_aside(run, checkpoint, on_progress)
        Store(run.runs_dir).restore(run, checkpoint, path_on_disk, on_progress=on_progress)
        date_as_written(path_on_disk, checkpoint)
    if differing or not checkpoint.present:
        displaced = [replace(c, present=False) for c in _sharing_files(run, checkpoint)]
        amend_checkpoints(run, [*displaced, replace(checkpoint, present=True)])


def set_aside(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> str:
    """Move whatever is in the checkpoint's place out of the way, and say where to."""
    _store_displaced_checkpoint(run, checkpoint, on_progress)
    place, path = move(run, checkpoint, run.path / SET_ASIDE), run.resolve(checkpoint.path)
    parts = (
        [checkpoint.entry, *(f.path for f in checkpoint.files or ())] if checkpoint.entry else []
    )
    moved = [name for name in dict.fromkeys(parts) if os.path.lexists(place / name)] or [""]
    rest = ", with the other files of its save" if len(moved) > 1 else ""
    return f"what was at {shown(path / moved[0])} is kept as {shown(place / moved[0])}{rest}."


def move(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> Path:
    """Rename what is at the checkpoint's path into `folder`, and return its new path.

    From another filesystem it goes to a hidden folder beside it, as a copy might not fit.
    """
    try:
        return _rename(run, checkpoint, folder)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    return _rename(run, checkpoint, place_of(run, checkpoint) / f".guard-{run.id}")


def place_of(run: RunFolder, checkpoint: Checkpoint) -> Path:
    """The folder that a trainer saved this checkpoint in, and would save the next one in."""
    path = run.resolve(checkpoint.path)
    return path if _is_group(checkpoint) else path.parent


def date_as_written(path: Path, checkpoint: Checkpoint) -> None:
    """Give a copy the original's mtime. Trainers prune by it, and guard recognises saves by it."""
    written_ns = epoch_ns(checkpoint.written_at)
    for file in [*(path / file.path for file in checkpoint.files or ()), path]:
        with suppress(PermissionError):  # a group's folder may be someone else's
            os.utime(file, ns=(written_ns, written_ns))
        if file.is_file():
            mark_as_copy(file)


def _is_group(checkpoint: Checkpoint) -> bool:
    """Whether it is some of the files in a folder, which may hold other things too."""
    name = final_name(os.path.basename(checkpoint.path))
    is_whole_folder = not checkpoint.entry and (is_checkpoint_folder(name) or name.isdigit())
    return checkpoint.files is not None and not is_whole_folder


def _rename(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> Path:
    if folder.name == SET_ASIDE or folder.name.startswith(".guard-"):
        folder.mkdir(mode=0o700, exist_ok=True)  # the files may come from a private folder
    source = run.resolve(checkpoint.path)
    folders = (folder if number == 1 else folder / str(number) for number in count(1))
    target = next(f / source.name for f in folders if not os.path.lexists(f / source.name))
    names = [file.path for file in checkpoint.files or ()] if _is_group(checkpoint) else [""]
    for name in names:
        if os.path.lexists(source / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(source / name, target / name)
    return target


def _sharing_files(run: RunFolder, checkpoint: Checkpoint) -> list[Checkpoint]:
    files = files_of(run, checkpoint)
    others = (c for c in recorded_checkpoints(run) if c.present and c.number != checkpoint.number)
    return [c for c in others if files & files_of(run, c)]


def _store_displaced_checkpoint(
    run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress
) -> None:
    """If another run's checkpoint is in the way, store it, for that run will look there."""
    paths = files_of(run, checkpoint)
    for other in all_runs(run.runs_dir) if os.path.isabs(checkpoint.path) else ():
        with suppress(GuardError, OSError):  # it has changed, or there is no room: it is still kept
            for theirs in read_checkpoints(other) if other != run else ():
                files = files_of(other, theirs) if theirs.present and is_whole(theirs) else ()
                if any(file in paths or not paths.isdisjoint(file.parents) for file in files):
                    store = Store(run.runs_dir)
                    store.store_checkpoint(other, theirs, "kept", on_progress=on_progress)
