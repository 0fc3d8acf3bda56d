"""A run's recorded checkpoints: reading the ledger, and comparing it with the files on disk."""

import os
from collections.abc import Iterable
from pathlib import Path

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.core.paths import shown
from guard.core.progress import Meter, OnProgress, no_progress
from guard.runs.good import was_good
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder

MAX_IDLE_ATTEMPTS = 3  # in a row, after which nothing resumes a run by itself
_ROUNDING_NS = 10**7  # a record's times are rounded


def read_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Every checkpoint in the ledger, oldest first, as last recorded."""
    lines = jsonio.read_lines(run.checkpoints_file, Checkpoint)
    latest = {line.number: line for line in lines}
    return run.located([latest[number] for number in sorted(latest)])


def recorded_checkpoints(run: RunFolder, manifest: Manifest | None = None) -> list[Checkpoint]:
    """As `read_checkpoints`, with those that only the manifest has, as after a full disk.

    The manifest is read if it is not given.
    """
    try:
        ledger = read_checkpoints(run)
    except OSError:
        ledger = []
    by_number = {c.number: c for c in (*(manifest or run.read_manifest()).checkpoints, *ledger)}
    return [by_number[number] for number in sorted(by_number)]


def named_path(checkpoint: Checkpoint) -> str:
    """The recorded path that a script is given, and a person is shown.

    For files that were saved side by side, `path` is their folder, and this is one of them.
    """
    return os.path.join(checkpoint.path, checkpoint.entry) if checkpoint.entry else checkpoint.path


def describe(run: RunFolder, checkpoint: Checkpoint) -> str:
    """A checkpoint as messages name it: `out/ckpt.pt (step 400)`."""
    name = shown(run.resolve(named_path(checkpoint)))
    if checkpoint.step is not None:
        return f"{name} (step {checkpoint.step})"
    return name if checkpoint.epoch is None else f"{name} (epoch {checkpoint.epoch})"


def loose_paths(checkpoint: Checkpoint) -> list[str]:
    """The checkpoint's recorded path or, if it is files that lie side by side, each of theirs."""
    return list(file_hashes(checkpoint)) if checkpoint.entry else [checkpoint.path]


def files_of(run: RunFolder, checkpoint: Checkpoint) -> set[Path]:
    """Where the checkpoint's files were written."""
    return set(map(run.resolve, file_hashes(checkpoint) or [checkpoint.path]))


def file_hashes(checkpoint: Checkpoint) -> dict[str, str]:
    """The SHA-256 of each of the checkpoint's files, by recorded path."""
    if checkpoint.files is not None:
        return {os.path.join(checkpoint.path, file.path): file.sha256 for file in checkpoint.files}
    return {checkpoint.path: checkpoint.sha256} if checkpoint.sha256 else {}


def artifact_hashes(checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
    """The SHA-256 of each file that is still on disk, by recorded path."""
    return {path: sha for c in checkpoints if c.present for path, sha in file_hashes(c).items()}


def write_sums(run: RunFolder, hashes: dict[str, str]) -> None:
    write_atomic(run.sums_file, b"".join(sum_line(*entry) for entry in hashes.items()))


def sum_line(path: str, sha256: str) -> bytes:
    """A line as `sha256sum` writes it, with its escapes for awkward names."""
    escaped = path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    prefix = "" if escaped == path else "\\"
    return os.fsencode(f"{prefix}{sha256}  {escaped}\n")


def idle_attempts(manifest: Manifest, first: int) -> int:
    """How many of the latest attempts in a row saved no resume point beyond where they began.

    Those before number `first` are not counted.
    """
    by_number = {c.number: c for c in manifest.checkpoints}
    idle = 0
    for attempt in reversed(manifest.attempts[first - 1 :]):
        if manifest.snapshot and manifest.snapshot.attempt == attempt.number:
            return idle
        start = attempt.from_snapshot or by_number.get(attempt.resumed_from or 0)
        saves = (c for c in manifest.checkpoints if c.attempt == attempt.number)
        for save in (c for c in saves if was_good(c) and c.role == "resume"):
            if start is None or save.step is None or start.step is None or save.step > start.step:
                return idle
        idle += 1
    return idle


def is_on_disk(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether it is recorded as present, and its path exists. The bytes there may have changed."""
    return checkpoint.present and os.path.exists(run.resolve(named_path(checkpoint)))


def is_untouched(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether its files are all there, with the date and the size that were recorded."""
    try:
        found = [path.stat() for path in files_of(run, checkpoint)]
    except OSError:
        return False
    late_ns = max(file.st_mtime_ns for file in found) - clock.epoch_ns(checkpoint.written_at)
    size_bytes = sum(file.st_size for file in found)
    return abs(late_ns) <= _ROUNDING_NS and checkpoint.size_bytes in (None, size_bytes)


def differing_files(
    run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress = no_progress
) -> list[Path]:
    """Hash the checkpoint's files, and return those that have changed or are gone."""
    from guard.core.hashing import hash_files  # not before the child starts

    wanted = {run.resolve(path): sha256 for path, sha256 in file_hashes(checkpoint).items()}
    meter = Meter(on_progress, checkpoint.size_bytes or 0)
    advance = meter.counter(f"checking {os.path.basename(checkpoint.path)}")
    return [path for path, found in hash_files(wanted, advance).items() if found != wanted[path]]
