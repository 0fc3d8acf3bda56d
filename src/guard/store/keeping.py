"""Storing a checkpoint that a run recorded."""

import os
from collections.abc import Callable
from pathlib import Path

from guard.store.disk import Disk, OnProgress
from guard.store.errors import ChangedError
from guard.store.files import Forerunners, Meter, open_regular
from guard.store.holds import place_of, write_hold
from guard.store.ingest import Ingest
from guard.store.pieces import find_extents
from guard.store.records import Hold, StoredFile, Version
from guard.store.staging import staging


def keep(
    disk: Disk,
    hold: Hold,
    root: Path,
    *,
    delta: bool,
    threads: int,
    min_free_bytes: int,
    on_progress: OnProgress,
) -> None:
    """Store the checkpoint at `root` and take the hold, all or nothing."""
    with disk.writing(on_progress), staging(disk, min_free_bytes) as stage:
        forerunners = Forerunners[str]()
        for earlier in disk.read_holds(hold.run_id) if delta else ():
            for file in earlier.files:
                forerunners.note(str(place_of(disk, earlier, file)), file.sha256)
        wanted = {file.sha256: file for file in hold.files if not disk.has_sound(file.sha256)}
        meter = Meter(on_progress, sum(file.size_bytes for file in wanted.values()))
        ingest = Ingest(stage, threads, verify=True)
        versions = []
        for file in wanted.values():
            path = root / file.path
            base = disk.find_version(forerunners.of(str(place_of(disk, hold, file))))
            if disk.version_file(file.sha256).exists():
                base = None  # it is being mended, and others may be chained to its lost blocks
            versions.append(_read(ingest, path, file, base, meter.counter(f"storing {path.name}")))
        stage.publish(versions)
        write_hold(disk, hold)


def _read(
    ingest: Ingest,
    path: Path,
    recorded: StoredFile,
    base: Version | None,
    advance: Callable[[int], None],
) -> Version:
    if not path.is_file():
        raise ChangedError(f"{path} is gone")
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size == recorded.size_bytes:
            extents = [
                e for e in find_extents(file) if e.offset + e.size_bytes <= recorded.size_bytes
            ]
            version = ingest.read(file, recorded.size_bytes, extents, base, advance)
            if version.sha256 == recorded.sha256:
                return version
    raise ChangedError(f"{path} has changed since it was recorded")
