"""Whether a run's files still have the hashes in its manifest."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from guard.core.hashing import Changed, hash_files
from guard.core.progress import Meter
from guard.runs.checkpoints import file_hashes
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.store import DamagedError, NotStoredError
from guard.store.parallel import default_threads
from guard.store.repository import Repository

FileOutcome = Literal["matches", "changed", "missing", "unreadable"]


class FileCheck(Struct, kw_only=True):
    path: str  # as recorded
    outcome: FileOutcome
    expected_sha256: str
    sha256: str | None = None
    problem: str | None = None  # why it could not be hashed
    torn: bool = False  # part of a checkpoint that was already torn when it was recorded
    artifact: bool = True  # made by the run, unlike its recorded diff and package list


def verify(
    run: RunFolder, manifest: Manifest, on_progress: Callable[[int, int], None]
) -> list[FileCheck]:
    """Read every file again. `on_progress` is told the bytes done and the bytes in all."""
    checks = check_files(run.path, _recorded_hashes(manifest), on_progress)
    torn = {p for c in manifest.checkpoints if c.state == "torn" for p in file_hashes(c).items()}
    for check in checks:
        check.torn = (check.path, check.expected_sha256) in torn
        check.artifact = check.path in manifest.artifact_hashes
    return [*checks, *_check_stored(run, manifest, on_progress)]


def _check_stored(
    run: RunFolder, manifest: Manifest, on_progress: Callable[[int, int], None]
) -> Iterator[FileCheck]:
    """The checkpoints that only the store has, as all those of a run that was pulled."""
    disk, on_disk = Repository(run.runs_dir), set(manifest.artifact_hashes.values())
    files = {
        file.sha256: (Path(hold.checkpoint.path, file.path), file.size_bytes)
        for hold in disk.read_holds(run.id)
        for file in hold.files
        if hold.source_run_id == run.id and file.sha256 not in on_disk
    }
    total_bytes = sum(size_bytes for _, size_bytes in files.values())
    advance = Meter(lambda _, done, total: on_progress(done, total), total_bytes).counter("")
    for sha256, (name, _) in files.items():
        path = os.path.relpath(disk.version_file(sha256), run.path)
        check = FileCheck(path=path, outcome="matches", expected_sha256=sha256, sha256=sha256)
        if outcome := _fault_in_store(disk, sha256, advance):
            check.outcome, check.sha256 = outcome, None
            check.problem = f"the store's copy of {name}; see guard store fsck"
        yield check


def _fault_in_store(
    disk: Repository, sha256: str, advance: Callable[[int], None]
) -> FileOutcome | None:
    from guard.store.read import verified_chunks  # numpy

    try:
        for chunk in verified_chunks(disk, sha256, default_threads()):
            advance(len(chunk))
    except NotStoredError:
        return "missing"
    except DamagedError:
        return "changed"
    except OSError:
        return "unreadable"
    return None


def check_files(
    folder: Path, expected: dict[str, str], on_progress: Callable[[int, int], None]
) -> list[FileCheck]:
    paths = {recorded: folder / recorded for recorded in expected}
    done_bytes, total_bytes = 0, sum(map(_size_bytes, set(paths.values())))

    def advance(count: int) -> None:
        nonlocal done_bytes
        done_bytes += count
        on_progress(done_bytes, total_bytes)

    found = hash_files(paths.values(), advance)
    return [_check(recorded, expected[recorded], found[path]) for recorded, path in paths.items()]


def _recorded_hashes(manifest: Manifest) -> dict[str, str]:
    """Configs and datasets are left out: they are the user's to go on changing."""
    inputs = [(manifest.env.packages, manifest.env.packages_sha256)]
    if manifest.git:
        inputs.append((manifest.git.diff, manifest.git.diff_sha256))
    return manifest.artifact_hashes | {path: sha256 for path, sha256 in inputs if path and sha256}


def _check(path: str, expected: str, found: str | Changed | OSError) -> FileCheck:
    check = FileCheck(path=path, outcome="changed", expected_sha256=expected)
    if isinstance(found, str):
        check.sha256, check.outcome = found, "matches" if found == expected else "changed"
    elif isinstance(found, Changed):
        check.problem = "it is being written"
    elif isinstance(found, FileNotFoundError | NotADirectoryError):
        check.outcome = "missing"
    else:
        check.outcome, check.problem = "unreadable", found.strerror
    return check


def _size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
