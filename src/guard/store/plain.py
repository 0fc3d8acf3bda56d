"""Plain copies: files that the store holds just as they are, because that is quickest."""

import os
from collections.abc import Callable
from pathlib import Path

from guard.core.atomic import sync_folder
from guard.core.hashing import Changed
from guard.core.progress import Meter, OnProgress
from guard.runs.drafts import Drafts
from guard.runs.run import RunFolder
from guard.store.errors import ChangedError
from guard.store.records import Hold, StoredFile
from guard.store.repository import Repository
from guard.store.transaction import no_room


def store_plain(
    repository: Repository, hold: Hold, root: Path, min_free_bytes: int, on_progress: OnProgress
) -> None:
    """Copy the checkpoint at `root`, or take its drafts, and record the hold: all or nothing."""
    drafts = Drafts(RunFolder(repository.runs_dir / hold.run_id), min_free_bytes)
    with repository.write_lock(on_progress):
        wanted = {f.sha256: f for f in hold.files if not repository.has_intact(f.sha256)}
        unread = [file for file in wanted.values() if not drafts.path(file.sha256).exists()]
        meter = Meter(on_progress, sum(file.size_bytes for file in unread))
        try:
            for file in unread:
                path = root / file.path
                _make_draft(drafts, path, file, meter.counter(f"copying {path.name}"))
                if not drafts.path(file.sha256).exists():
                    raise no_room(repository, min_free_bytes)
            for sha256 in wanted:
                with drafts.path(sha256).open("rb") as draft:
                    os.fsync(draft.fileno())
            for sha256 in wanted:
                drafts.path(sha256).replace(repository.plain_file(sha256))
        finally:
            for file in hold.files:
                drafts.discard(file.sha256)
        sync_folder(repository.plain_dir)
        repository.write_hold(hold)


def _make_draft(
    drafts: Drafts, path: Path, recorded: StoredFile, advance: Callable[[int], None]
) -> None:
    """Raises ChangedError unless the file still has its recorded SHA-256."""
    if not path.is_file():
        raise ChangedError(f"{path} is gone")
    try:
        has_size = path.stat().st_size == recorded.size_bytes
        is_same = has_size and drafts.hash_and_copy(path, advance) == recorded.sha256
    except (Changed, FileNotFoundError):
        is_same = False
    if not is_same:
        raise ChangedError(f"{path} has changed since it was recorded")
