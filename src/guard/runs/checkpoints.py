"""A run's checkpoints as recorded: checkpoints.jsonl, and the hashes that follow from it."""

import os
from collections.abc import Iterable

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder


def read_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Every version, oldest first, as last recorded."""
    lines = jsonio.read_lines(run.checkpoints_file, Checkpoint)
    return sorted({line.number: line for line in lines}.values(), key=lambda c: c.number)


def recorded_checkpoints(run: RunFolder, manifest: Manifest) -> list[Checkpoint]:
    """Every version, oldest first. The manifest has what a full disk kept out of the ledger."""
    try:
        ledger = read_checkpoints(run)
    except OSError:
        ledger = []
    by_number = {c.number: c for c in (*manifest.checkpoints, *ledger)}
    return [by_number[number] for number in sorted(by_number)]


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
    return os.fsencode("\\" * (escaped != path) + f"{sha256}  {escaped}\n")


def last_good(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    """The newest intact checkpoint of the run's own that can still be had, resume points first."""
    good = (
        c
        for c in checkpoints
        if c.state == "intact" and c.owner == "run" and (c.present or c.stored)
    )
    return max(good, key=lambda c: (c.role == "resume", c.number), default=None)
