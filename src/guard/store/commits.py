"""The store's history and contents: `commit`, `log`, `status` and `size`."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.core.progress import OnProgress
from guard.runs.command_line import line_in
from guard.runs.records import Metrics
from guard.store.blocks import block_sizes
from guard.store.errors import NotStoredError, StoreError
from guard.store.files import settled_signature, sha256_of, signature
from guard.store.records import Commit, FileStatus, Sizes, StoredFile, Tracked, Version, split_ids
from guard.store.repository import Repository, seal


def commit(repository: Repository, message: str, step: int | None, metrics: Metrics) -> Commit:
    add = line_in(repository.runs_dir, "store add", "PATH")
    nothing = StoreError(f"nothing new to commit; first: {add}")
    if not repository.exists():
        raise nothing
    with repository.write_lock(), repository.update_lock():
        number = repository.next_commit_number()
        added = [entry for entry in repository.read_index().files if entry.for_commit == number]
        committed = _last_committed(repository)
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
        write_atomic(repository.commits_dir / f"{number:08d}", seal(new))
    return new


def log(repository: Repository, path: Path | None) -> list[Commit]:
    commits = repository.read_commits()[::-1]
    return [
        c
        for c in commits
        if path is None or any(repository.is_under(f.path, path) for f in c.files)
    ]


def status(repository: Repository, on_progress: OnProgress) -> list[FileStatus]:
    entries = sorted(repository.read_index().files, key=lambda entry: entry.file.path)
    committed = _last_committed(repository)
    reread = [entry for entry in entries if _refresh_hash(repository, entry, on_progress)]
    if reread:
        with (
            suppress(OSError),
            repository.write_lock(on_progress),
            repository.editing_index() as tracked,
        ):
            for entry in reread:  # only a cache, so a read-only store skips this
                if (current := tracked.get(entry.file.path)) and current.file == entry.file:
                    current.seen, current.seen_sha256 = entry.seen, entry.seen_sha256
    return [
        FileStatus(
            path=entry.file.path, state=_state(repository, entry, committed), stored=entry.file
        )
        for entry in entries
    ]


def _refresh_hash(repository: Repository, entry: Tracked, on_progress: OnProgress) -> bool:
    """Update the entry's cached hash if `stat` cannot tell whether the file changed."""
    path = repository.project / entry.file.path
    now = signature(path)
    if now == entry.seen or not path.is_file() or now[0] != entry.file.size_bytes:
        return False
    entry.seen = settled_signature(path)
    entry.seen_sha256 = sha256_of(path, on_progress)
    return True


def _state(
    repository: Repository, entry: Tracked, committed: dict[str, StoredFile]
) -> Literal["clean", "added", "changed", "missing"]:
    now = signature(repository.project / entry.file.path)
    if not now:
        return "missing"
    if now != entry.seen or entry.seen_sha256 not in (entry.file.sha256, entry.file.lossy_of):
        return "changed"
    return "clean" if committed.get(entry.file.path) == entry.file else "added"


def _last_committed(repository: Repository) -> dict[str, StoredFile]:
    return {file.path: file for commit in repository.read_commits() for file in commit.files}


def measure(repository: Repository, path: Path | None) -> Sizes:
    """The sizes for `Store.size`. A version counts once for each path that has had it."""
    files = [file for commit in repository.read_commits() for file in commit.files]
    files += [entry.file for entry in repository.read_index().files]
    copies = {(repository.project / file.path, file.sha256) for file in files}
    copies |= {
        (repository.original_path(h, file), file.sha256)
        for h in repository.read_holds()
        for file in h.files
    }
    hashes = [sha for place, sha in copies if path is None or repository.is_under(str(place), path)]
    if path is not None and not hashes:
        raise NotStoredError(f"the store has no version of {path}")
    plain = {sha: _size_bytes(str(repository.plain_file(sha))) for sha in hashes}
    plain = {sha: size for sha, size in plain.items() if not repository.version_file(sha).exists()}
    original_bytes = sum(plain.get(sha, 0) for sha in hashes)
    whole: dict[bytes, int] = {}
    kept: dict[bytes, float] = {}
    needed: set[bytes] = set()
    for version in filter(None, map(repository.find_version, hashes)):
        original_bytes += version.size_bytes
        needed.update(version.needs())
        for id, size_bytes, fraction in _blocks(version):
            whole[id] = size_bytes
            kept[id] = max(kept.get(id, 0), size_bytes * fraction)
    if path is None:
        stored = [
            f"{folder}/{name}" for folder, _, names in os.walk(repository.path) for name in names
        ]
    else:
        stored = [
            *map(repository.block_file, needed),
            *(str(repository.version_file(sha)) for sha in set(hashes)),
            *(str(repository.plain_file(sha)) for sha in set(hashes)),
        ]
    return Sizes(
        versions=len(hashes),
        original_bytes=original_bytes,
        deduplicated_bytes=sum(whole.values()) + sum(plain.values()),
        sparsified_bytes=round(sum(kept.values())) + sum(plain.values()),
        compressed_bytes=sum(map(_size_bytes, stored)),
    )


def _blocks(version: Version) -> list[tuple[bytes, int, float]]:
    """Each block's id, its size, and the fraction of its values that were kept."""
    lossy = version.lossy
    fractions = {loss.name: lossy.fraction for loss in lossy.tensors} if lossy else {}
    rest_bytes = version.size_bytes - sum(extent.size_bytes for extent in version.extents)
    streams = [(e.blocks, e.size_bytes, fractions.get(e.name, 1.0)) for e in version.extents]
    return [
        (id, size_bytes, fraction)
        for packed, total_bytes, fraction in (*streams, (version.rest, rest_bytes, 1.0))
        for id, size_bytes in zip(split_ids(packed), block_sizes(total_bytes), strict=True)
    ]


def _size_bytes(path: str) -> int:
    with suppress(FileNotFoundError):  # a gc or a writer may have removed it
        return os.stat(path).st_size
    return 0
