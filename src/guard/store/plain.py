"""Plain copies: files that the store holds just as they are, because that is quickest."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
                with reading_recorded(path, file) as check:
                    check(drafts.hash_and_copy(path, meter.counter(f"copying {path.name}")))
                if (error := drafts.last_error) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise error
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


@contextmanager
def reading_recorded(path: Path, recorded: StoredFile) -> Iterator[Callable[[str], None]]:
    """For reading a checkpoint's file. Yields a function to call with the SHA-256 that was read.

    Raises ChangedError unless the file is there, and is as recorded.
    """

    def check(sha256: str) -> None:
        if sha256 != recorded.sha256:
            raise Changed(path)

    if not path.is_file():
        raise ChangedError(f"{path} is gone")
    try:
        if path.stat().st_size != recorded.size_bytes:
            raise Changed(path)
        yield check
    except Changed:
        raise ChangedError(f"{path} has changed since it was recorded") from None
    except FileNotFoundError as error:
        if error.filename not in (path, str(path)):  # something of the store's is missing
            raise
        raise ChangedError(f"{path} is gone") from None
