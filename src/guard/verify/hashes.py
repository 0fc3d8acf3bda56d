"""Checks that a run's files still have the hashes in its manifest."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from guard.core.hashing import Changed, hash_files
from guard.core.progress import Meter, OnProgress
from guard.runs.checkpoints import file_hashes
from guard.runs.command_line import line_in
from guard.runs.good import is_healthy
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import RunFolder
from guard.store import DamagedError, NotStoredError
from guard.store.parallel import default_threads
from guard.store.repository import Repository

FileOutcome = Literal["matches", "changed", "missing", "unreadable"]


class FileCheck(Struct, kw_only=True):
    """The result of hashing one file again."""

    path: str  # as recorded
    outcome: FileOutcome
    expected_sha256: str
    sha256: str | None = None
    problem: str | None = None  # why it could not be hashed
    torn: bool = False  # part of a checkpoint that was already torn when it was recorded
    nan_weights: bool = False  # part of one whose weights had turned NaN
    artifact: bool = True  # false for what guard wrote: the recorded diff and the package list


def check_run_files(run: RunFolder, manifest: Manifest, on_progress: OnProgress) -> list[FileCheck]:
    """Hash every recorded file again, on disk or in the store."""
    label = f"Verifying {run.id}"
    checks = check_files(run.path, _recorded_hashes(manifest), label, on_progress)
    # A resumed run may write the same bytes again, as part of a better save.
    latest = {file: c for c in manifest.checkpoints for file in file_hashes(c).items()}
    for check in checks:
        if save := latest.get((check.path, check.expected_sha256)):
            check.nan_weights, check.torn = not is_healthy(save), save.state == "torn"
        check.artifact = check.path in manifest.artifact_hashes
    return [*checks, *_check_stored(run, manifest, label, on_progress)]


def _check_stored(
    run: RunFolder, manifest: Manifest, label: str, on_progress: OnProgress
) -> Iterator[FileCheck]:
    """Check the checkpoints that exist only in the store, as do all those of a pulled run."""
    repository, on_disk = Repository(run.runs_dir), set(manifest.artifact_hashes.values())
    files = {
        file.sha256: (Path(hold.checkpoint.path, file.path), file.size_bytes)
        for hold in repository.read_holds(run.id)
        for file in hold.files
        if hold.source_run_id == run.id and file.sha256 not in on_disk
    }
    total_bytes = sum(size_bytes for _, size_bytes in files.values())
    advance = Meter(on_progress, total_bytes).counter(label)
    for sha256, (name, _) in files.items():
        plain = repository.plain_file(sha256)
        path = os.path.relpath(
            plain if plain.exists() else repository.version_file(sha256), run.path
        )
        check = FileCheck(path=path, outcome="matches", expected_sha256=sha256, sha256=sha256)
        if outcome := _stored_copy_problem(repository, sha256, advance):
            check.outcome, check.sha256 = outcome, None
            fsck = line_in(run.runs_dir, "store fsck")
            check.problem = f"the store's copy of {name}; see {fsck}"
        yield check


def _stored_copy_problem(
    repository: Repository, sha256: str, advance: Callable[[int], None]
) -> FileOutcome | None:
    from guard.store.read import verified_chunks  # imports numpy, which is slow

    try:
        for chunk in verified_chunks(repository, sha256, default_threads()):
            advance(len(chunk))
    except NotStoredError:
        return "missing"
    except DamagedError:
        return "changed"
    except OSError:
        return "unreadable"
    return None


def check_files(
    folder: Path, expected: dict[str, str], label: str, on_progress: OnProgress
) -> list[FileCheck]:
    """Hash the files of `expected`, which maps paths relative to `folder` to SHA-256s."""
    paths = {recorded: folder / recorded for recorded in expected}
    meter = Meter(on_progress, sum(map(_size_bytes, set(paths.values()))))
    found = hash_files(paths.values(), meter.counter(label))
    return [_check(recorded, expected[recorded], found[path]) for recorded, path in paths.items()]


def _recorded_hashes(manifest: Manifest) -> dict[str, str]:
    """The hashes to check. Configs and datasets are left out, since the user may change them."""
    inputs = [(manifest.env.packages, manifest.env.packages_sha256)]
    if manifest.git:
        inputs.append((manifest.git.diff, manifest.git.diff_sha256))
    of_snapshot = file_hashes(manifest.snapshot) if manifest.snapshot else {}
    is_kept = manifest.snapshot and manifest.snapshot.present and manifest.state not in LIVE_STATES
    return (
        manifest.artifact_hashes
        | (of_snapshot if is_kept else {})
        | {path: sha256 for path, sha256 in inputs if path and sha256}
    )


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
