"""Sending and fetching a run's result files, which runs/results.py finds."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from guard.core import permissions
from guard.core.atomic import write_atomic
from guard.core.hashing import hash_file
from guard.core.paths import real_path
from guard.provenance.code import is_secret_file
from guard.provenance.fingerprints import is_secret_in
from guard.remotes.format import ResultEntry, data_name, is_safe_path, redacted
from guard.remotes.remote import Remote
from guard.remotes.transport import RemoteError
from guard.runs.records import Checkpoint
from guard.runs.results import MAX_FILE_BYTES, result_files
from guard.runs.run import RunFolder


@dataclass
class OutgoingResults:
    """A run's result files as a remote gets them. Together they are small enough to hold."""

    entries: dict[str, ResultEntry] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)  # by object name
    redacted: list[str] = field(default_factory=list)
    secret: list[str] = field(default_factory=list)  # left out, since they cannot be redacted
    over_limits: list[str] = field(default_factory=list)


def read_results(
    run: RunFolder, checkpoints: list[Checkpoint], *, with_secret: bool
) -> OutgoingResults:
    """Text is redacted. `with_secret` takes in key files, and binaries that hold a known secret."""
    found = result_files(run, checkpoints)
    results = OutgoingResults(over_limits=found.over_limits)
    for path in found.within_limits:
        with suppress(FileNotFoundError, PermissionError):
            file = run.resolve(path)
            original = file.read_bytes()
            cannot_redact = _is_binary(original) and _holds_secret(run, file, original)
            if (is_secret_file(path) or cannot_redact) and not with_secret:
                results.secret.append(path)
                continue
            if (data := _as_sent(run, original)) != original:
                results.redacted.append(path)
            mode = permissions.strictest([permissions.for_copy(file, run.runs_dir)])
            results.entries[path] = ResultEntry(data_name(run.id, "part", data), mode)
            results.contents[results.entries[path].part] = data
    return results


def check_result_paths(run_id: str, entries: dict[str, ResultEntry]) -> None:
    if not all(path.startswith("output/") and is_safe_path(path) for path in entries):
        raise RemoteError(f"{run_id} has a file whose name is not safe to write")


def fetch_results(
    remote: Remote, run: RunFolder, entries: dict[str, ResultEntry], replaceable: dict[str, str]
) -> Iterator[tuple[str, bool]]:
    """Yield each file that is not here as the remote has it, and whether it has now been written.

    One that is in the way is replaced only if it has the SHA-256 that `replaceable` gives it.
    """
    for path, entry in entries.items():
        file = run.resolve(path)
        may_write = not os.path.lexists(file)
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= 2 * MAX_FILE_BYTES:
            data = file.read_bytes()
            if entry.part in (data_name(run.id, "part", d) for d in (data, _as_sent(run, data))):
                continue
            may_write = hash_file(file) == replaceable.get(path)
        if may_write and real_path(file.parent).is_relative_to(real_path(run.path)):
            with suppress(FileExistsError, NotADirectoryError):  # a file has its folder's name
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(file, remote.content(entry.part), mode=entry.mode & 0o666 | 0o600)
                yield path, True
                continue
        yield path, False


def _is_binary(data: bytes) -> bool:
    """Whether redacting could break it. A PDF may be all ASCII, but has offsets in it."""
    try:
        return "\0" in data.decode() or data.startswith(b"%PDF")
    except UnicodeDecodeError:
        return True


def _holds_secret(run: RunFolder, file: Path, data: bytes) -> bool:
    """For a binary. One with no NUL may be text in another encoding, so it is searched as text."""
    return is_secret_in(run, [file]) or (b"\0" not in data and redacted(run, data) != data)


def _as_sent(run: RunFolder, data: bytes) -> bytes:
    return data if _is_binary(data) else redacted(run, data)
