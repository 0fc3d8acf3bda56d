"""Reads the last lines of a run's files, which after a week are too long to read whole."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from guard.core import jsonio
from guard.core.text import without_escapes
from guard.core.units import KIB
from guard.runs.run import RunFolder

T = TypeVar("T")

_OUTPUT_BYTES = 64 * KIB


def last_records(path: Path, kind: type[T], size_bytes: int) -> list[T]:
    """The whole records in the last `size_bytes` of a JSON Lines file, which need not exist."""
    records = []
    for line in _tail(path, size_bytes).split(b"\n")[:-1]:
        with suppress(ValueError):  # such as the first, whose start was cut off
            records.append(jsonio.decode(line, kind))
    return records


def last_output(run: RunFolder, count: int) -> list[str]:
    """The last lines that the script printed, without colours, and a progress bar as it ended."""
    data = _tail(run.log_file, _OUTPUT_BYTES)
    data = _tail(run.older_log_file, _OUTPUT_BYTES - len(data)) + data
    if not data:
        return []
    lines = without_escapes(data.decode(errors="replace")).rstrip().split("\n")
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines[-count:]]


def _tail(path: Path, size_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size_bytes))
            return file.read(size_bytes)
    except OSError:
        return b""
