"""Whether a run's files still have the hashes in its manifest."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from guard.checkpoints.hashing import Changed, hash_files
from guard.runs.folder import RunFolder
from guard.runs.ledger import file_hashes
from guard.runs.records import Manifest

Outcome = Literal["matches", "changed", "missing", "unreadable"]


class FileCheck(Struct, kw_only=True):
    path: str  # as recorded
    outcome: Outcome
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
    return checks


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
