"""Moving an ended run's checkpoints, and bringing them back, with its records kept true.

No one's file is deleted or overwritten here: what is in the way is renamed.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints.names import is_checkpoint_folder, undrafted
from guard.checkpoints.window import to_ns
from guard.core import jsonio, procfs
from guard.core.errors import GuardError
from guard.runs import ledger
from guard.runs.folder import RunFolder
from guard.runs.liveness import take_lock
from guard.runs.lookup import all_runs
from guard.runs.records import Checkpoint
from guard.store import Store
from guard.workflows.selection import (
    OnProgress,
    UnavailableError,
    differing_files,
    is_stored,
    recorded_checkpoints,
    shown,
    unavailable,
)


def bring_home(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> Iterator[str]:
    """See that the recorded bytes are where the run wrote them, and yield what that took.

    Raises GuardError if they cannot be had.
    """
    home = run.resolve(checkpoint.path)
    if differing := differing_files(run, checkpoint, on_progress):
        if not is_stored(run, checkpoint):
            raise UnavailableError(unavailable(run, checkpoint))
        _remove_drafts({path.parent for path in differing})
        if any(map(os.path.lexists, differing)):
            yield set_aside(run, checkpoint, on_progress)
        Store(run.runs_dir).restore(run, checkpoint, home, on_progress=on_progress)
        date_as_written(home, checkpoint)
    if differing or not checkpoint.present:
        displaced = [replace(c, present=False) for c in _sharing_files(run, checkpoint)]
        amend(run, [*displaced, replace(checkpoint, present=True)])


def set_aside(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> str:
    """Move whatever is in the checkpoint's place out of the way, and say where to."""
    _keep_for_its_own_run(run, checkpoint, on_progress)
    place = move(run, checkpoint, run.path / "set-aside")
    return f"what was at {shown(run.resolve(checkpoint.path))} is kept as {shown(place)}."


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
    """The folder in which a trainer would write the next one."""
    path = run.resolve(checkpoint.path)
    return path if _is_group(checkpoint) else path.parent


def files_of(run: RunFolder, checkpoint: Checkpoint) -> set[Path]:
    return set(map(run.resolve, ledger.file_hashes(checkpoint) or [checkpoint.path]))


def date_as_written(path: Path, checkpoint: Checkpoint) -> None:
    """Trainers prune by date, and guard tells a new save from an old one by it."""
    written_ns = to_ns(checkpoint.written_at)
    for file in [*(path / file.path for file in checkpoint.files or ()), path]:
        with suppress(PermissionError):  # a group's folder may be someone else's
            os.utime(file, ns=(written_ns, written_ns))


def amend(run: RunFolder, changed: list[Checkpoint]) -> None:
    """Record new facts about an ended run's checkpoints."""
    by_number = {c.number: c for c in (*recorded_checkpoints(run), *changed)}
    if (lock := take_lock(run)) is None:
        raise GuardError(f"{run.id} is live")
    try:
        jsonio.append_line(run.checkpoints_file, *changed)
        checkpoints = list(by_number.values())
        hashes = ledger.artifact_hashes(checkpoints)
        manifest = replace(run.read_manifest(), checkpoints=checkpoints, artifact_hashes=hashes)
        run.write_manifest(manifest)
        ledger.write_sums(run, hashes)
    finally:
        run.lock_file.unlink(missing_ok=True)
        os.close(lock)


def _remove_drafts(folders: set[Path]) -> None:
    """Those of a guard that was killed while it restored a file."""
    for draft in (draft for folder in folders for draft in folder.glob(".guard-[0-9]*-*-*.tmp")):
        pid = draft.name.split("-")[1]
        if pid.isdecimal() and not procfs.running(int(pid)):
            draft.unlink(missing_ok=True)


def _is_group(checkpoint: Checkpoint) -> bool:
    """Its folder may hold other things, which are none of its business."""
    name = undrafted(os.path.basename(checkpoint.path))
    return checkpoint.files is not None and not (is_checkpoint_folder(name) or name.isdigit())


def _rename(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> Path:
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


def _keep_for_its_own_run(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
    """Another run's checkpoint goes into the store, where that run will look for it."""
    files = files_of(run, checkpoint)
    for other in all_runs(run.runs_dir) if os.path.isabs(checkpoint.path) else ():
        with suppress(GuardError, OSError):  # it has changed, or there is no room: it is still kept
            for theirs in ledger.read_checkpoints(other) if other.id != run.id else ():
                if theirs.present and theirs.state == "intact" and files & files_of(other, theirs):
                    store = Store(run.runs_dir)
                    store.store_checkpoint(other, theirs, "kept", on_progress=on_progress)
