"""`commit`, `status` and `log`."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Literal

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.runs.records import Metrics
from guard.store.disk import Disk, OnProgress, real, seal
from guard.store.errors import StoreError
from guard.store.files import settled_signature, sha256_of, signature
from guard.store.records import Commit, StoredFile, Tracked
from guard.store.results import FileStatus


def commit(disk: Disk, message: str, step: int | None, metrics: Metrics) -> Commit:
    nothing = StoreError("nothing new to commit; first: guard store add PATH")
    if not disk.exists():
        raise nothing
    with disk.writing(), disk.updating():
        number = disk.next_commit_number()
        added = [entry for entry in disk.read_index().files if entry.for_commit == number]
        committed = _last_committed(disk)
        if all(committed.get(entry.file.path) == entry.file for entry in added):
            raise nothing
        steps = {entry.step for entry in added} - {None}
        if step is None and len(steps) == 1:
            step = steps.pop()
        files = [entry.file for entry in added]
        new = Commit(
            id="0" * 64,
            number=number,
            time=clock.stamp(),
            message=message,
            step=step,
            metrics=metrics,
            files=files,
        )
        new.id = hashlib.sha256(jsonio.encode(new)).hexdigest()
        new = jsonio.decode(jsonio.encode(new), Commit)  # never write what cannot be read back
        # This one write also unmarks the added files, as their `for_commit` is now in the past.
        write_atomic(disk.commits_dir / f"{number:08d}", seal(new))
    return new


def log(disk: Disk, path: Path | None) -> list[Commit]:
    commits = disk.read_commits()[::-1]
    return [
        c for c in commits if path is None or any(is_under(disk, f.path, path) for f in c.files)
    ]


def is_under(disk: Disk, recorded: str, path: Path) -> bool:
    """Whether a recorded path is `path`, or is in that folder."""
    whole = disk.project / recorded
    return whole == disk.project / disk.recorded(path) or whole.is_relative_to(real(path))


def status(disk: Disk, on_progress: OnProgress) -> list[FileStatus]:
    entries = sorted(disk.read_index().files, key=lambda entry: entry.file.path)
    committed = _last_committed(disk)
    reread = [entry for entry in entries if _look_again(disk, entry, on_progress)]
    if reread:
        with suppress(OSError), disk.writing(on_progress), disk.editing_index() as tracked:
            for entry in reread:  # only a cache, so a read-only store does without
                if (current := tracked.get(entry.file.path)) and current.file == entry.file:
                    current.seen, current.seen_sha256 = entry.seen, entry.seen_sha256
    return [
        FileStatus(path=entry.file.path, state=_state(disk, entry, committed), stored=entry.file)
        for entry in entries
    ]


def _look_again(disk: Disk, entry: Tracked, on_progress: OnProgress) -> bool:
    """Hash the file if only that can tell whether it changed."""
    path = disk.project / entry.file.path
    now = signature(path)
    if now == entry.seen or not path.is_file() or now[0] != entry.file.size_bytes:
        return False
    entry.seen = settled_signature(path)
    entry.seen_sha256 = sha256_of(path, on_progress)
    return True


def _state(
    disk: Disk, entry: Tracked, committed: dict[str, StoredFile]
) -> Literal["clean", "added", "changed", "missing"]:
    now = signature(disk.project / entry.file.path)
    if not now:
        return "missing"
    if now != entry.seen or entry.seen_sha256 not in (entry.file.sha256, entry.file.lossy_of):
        return "changed"
    return "clean" if committed.get(entry.file.path) == entry.file else "added"


def _last_committed(disk: Disk) -> dict[str, StoredFile]:
    return {file.path: file for commit in disk.read_commits() for file in commit.files}
