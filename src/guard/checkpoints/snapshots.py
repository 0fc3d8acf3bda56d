"""Checking and hashing a run's newest snapshot, and deleting those that it replaces."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guard.agent.protocol import WEIGHTS_KEY
from guard.checkpoints import names, validate
from guard.checkpoints.grouping import CheckpointKey, DiskState, FileStamp
from guard.checkpoints.health import HealthCheck
from guard.core.atomic import sync_folder
from guard.core.clock import epoch_ns, stamp_of_ns
from guard.core.errors import GuardError
from guard.core.hashing import Changed
from guard.formats.inspect import inspect_file
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.runs.snapshots import Part, snapshot_folder, snapshot_numbers, whole_parts

_DELETED_SUFFIX = ".deleted"


def keep_newest_good(
    run: RunFolder,
    manifest: Manifest,
    *,
    up_to: int | None = None,
    after_power_loss: bool = False,
    on_bad: Callable[[str], None] = lambda _: None,
) -> Checkpoint | None:
    """Return the record of the newest good snapshot, which is then the only one on disk.

    Those numbered above `up_to` are left alone, as they may be under way. `on_bad` is told why
    one that had all its parts is no good.
    """
    kept = manifest.snapshot
    numbers = [number for number in snapshot_numbers(run) if up_to is None or number <= up_to]
    newer = [number for number in numbers if kept is None or number > kept.number]
    if after_power_loss and kept and kept.number in numbers:
        newer = []  # one that had been synced would have replaced it
    for number in newer:
        if parts := whole_parts(snapshot_folder(run, number)):
            try:
                kept = _checked(run, manifest, number, parts)
                break
            except (GuardError, Changed, OSError) as error:
                on_bad(str(error))
    for number in numbers:
        if kept is None or number != kept.number:
            _delete(snapshot_folder(run, number))
    return kept


def delete_all(run: RunFolder) -> None:
    shutil.rmtree(run.snapshots_dir, ignore_errors=True)


def _checked(run: RunFolder, manifest: Manifest, number: int, parts: dict[str, Part]) -> Checkpoint:
    """Its record, once it is safely on the disk. Raises GuardError if it is torn or NaN."""
    folder = snapshot_folder(run, number)
    on_disk = _synced(folder)
    paths = [str(folder / name) for name in on_disk.files if names.is_checkpoint_file(name, ())]
    for path in paths:
        if (found := inspect_file(Path(path))).state == "torn":
            raise GuardError(f"{os.path.basename(path)} is torn: {found.problem}")
    name, first = next(iter(parts.items()))
    under = "" if first.framework else f"{WEIGHTS_KEY}."  # a loop's variables may well hold NaN
    health = HealthCheck(run).check(paths, on_disk.saved_ns, under)
    if health.finite is False:
        raise GuardError(f"it has {health.problem}")
    sha256, files = validate.digest(CheckpointKey(str(folder)), on_disk, lambda _: None)
    begun = (a.number for a in manifest.attempts if epoch_ns(a.started_at) <= on_disk.saved_ns)
    return Checkpoint(
        number=number,
        attempt=max(begun, default=manifest.attempts[-1].number),
        path=run.recorded(folder),
        step=first.step,
        role="resume",
        size_bytes=on_disk.size_bytes,
        sha256=sha256,
        state="intact",
        finite=health.finite,
        evidence="agent",
        written_at=stamp_of_ns(on_disk.saved_ns),
        files=files,
        entry=os.path.normpath(f"{name}/{first.entry}"),
    )


def _synced(folder: Path) -> DiskState:
    """The folder's files, after making them and their names survive a power loss."""
    files = {}
    for above, _, file_names in os.walk(folder):
        for path in (Path(above, name) for name in file_names):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                found = os.fstat(file.fileno())
            stamp = FileStamp(found.st_ino, found.st_size, found.st_mtime_ns)
            files[str(path.relative_to(folder))] = stamp
        sync_folder(above)
    sync_folder(folder.parent)
    sync_folder(folder.parent.parent)
    return DiskState(files, max(file.modified_ns for file in files.values()))


def _delete(folder: Path) -> None:
    """It is renamed first, so that nothing meets half of it under its name."""
    with suppress(OSError):
        folder.rename(f"{folder}{_DELETED_SUFFIX}")
    for left in (folder, *folder.parent.glob(f"*{_DELETED_SUFFIX}")):
        shutil.rmtree(left, ignore_errors=True)
