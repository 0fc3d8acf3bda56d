"""`fsck`: decode every version, and report what any damage affects."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from guard.core.progress import Meter, OnProgress
from guard.store.blocks import MAX_DEPTH, read_block
from guard.store.errors import DamagedError, NotStoredError
from guard.store.read import pin, verified_chunks
from guard.store.records import Checked, Commit, Damage, Hold, Index
from guard.store.repository import Repository, listing, read_record

T = TypeVar("T")


def fsck(repository: Repository, threads: int, on_progress: OnProgress) -> Checked:
    """Check the store. Only the version being read is pinned, so no run has to wait."""
    repository.exists()
    users, damage = _users(repository)
    hashes = repository.hashes()
    meter = Meter(on_progress, sum(repository.size_of(sha256) or 0 for sha256 in hashes))
    affected: dict[str, list[str]] = defaultdict(list)
    check_chain = _chain_checker(repository)
    for sha256 in hashes:
        with suppress(NotStoredError):  # a gc may have taken it since
            for problem in _problems(repository, sha256, check_chain, threads, meter):
                affected[problem].append(sha256)
    for sha256 in (users.keys() & _users(repository)[0].keys()) - set(hashes):
        affected[f"the record of version {sha256} is missing"].append(sha256)
    for problem, versions in affected.items():
        used_by = [user for sha256 in versions for user in users.get(sha256, [])]
        damage.append(Damage(problem=problem, versions=versions, used_by=used_by))
    if affected:
        _forget_signatures(
            repository, {sha256 for versions in affected.values() for sha256 in versions}
        )
    return Checked(versions=len(hashes), damage=damage)


def _problems(
    repository: Repository,
    sha256: str,
    check_chain: Callable[[bytes], str | None],
    threads: int,
    meter: Meter,
) -> set[str]:
    try:
        if repository.version_file(sha256).exists():
            with pin(repository, sha256):
                ids = repository.read_version(sha256).blocks()
                if problems := set(filter(None, map(check_chain, ids))):
                    return problems
        advance = meter.counter(f"checking {sha256[:12]}")
        for chunk in verified_chunks(repository, sha256, threads):
            advance(len(chunk))
    except DamagedError as error:
        return {str(error)}
    return set()


def _chain_checker(repository: Repository) -> Callable[[bytes], str | None]:
    """A function that returns the problem with a block's chain, if there is one.

    It names the damaged block itself, so all versions that depend on it are reported together.
    """

    @cache
    def base_or_problem(id: bytes) -> bytes | str:
        try:
            return read_block(repository.block_file, id).base
        except DamagedError as error:
            return str(error)

    def check_chain(id: bytes) -> str | None:
        link: bytes | str = id
        for _ in range(MAX_DEPTH + 1):
            if link and isinstance(link, bytes):
                link = base_or_problem(link)
        return link if isinstance(link, str) else None

    return check_chain


def _users(repository: Repository) -> tuple[dict[str, list[str]], list[Damage]]:
    """The commits, holds and paths that refer to each version, and any damaged records."""
    users: dict[str, list[str]] = defaultdict(list)
    damage: list[Damage] = []

    def read(paths: list[Path], kind: type[T]) -> Iterator[T]:
        for path in paths:
            try:
                yield read_record(path, kind)
            except DamagedError as error:
                damage.append(Damage(problem=str(error)))
            except FileNotFoundError:
                continue

    for commit in read(listing(repository.commits_dir), Commit):
        for file in commit.files:
            users[file.sha256].append(f"{file.path} in commit {commit.id[:12]}")
    for hold in read(repository.hold_files(), Hold):
        for file in hold.files:
            path = Path(hold.checkpoint.path, file.path)
            users[file.sha256].append(f"{path}, {hold.kind} in run {hold.run_id}")
    for index in read([repository.index_file], Index):
        for entry in index.files:
            if entry.file.sha256 not in users:
                users[entry.file.sha256].append(f"{entry.file.path}, added")
    return users, damage


def _forget_signatures(repository: Repository, hashes: set[str]) -> None:
    """Make the next `add` read these files again, which repairs their blocks."""
    with (
        suppress(OSError, DamagedError),
        repository.write_lock(),
        repository.editing_index() as tracked,
    ):
        for entry in tracked.values():
            if entry.file.sha256 in hashes:
                entry.seen_sha256, entry.seen = "", []
