"""A run's result files: the small files in its `output/` that are no part of a checkpoint."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from guard.core.hashing import Changed, hash_file
from guard.core.units import MIB
from guard.runs.checkpoints import file_hashes, named_path
from guard.runs.copies import is_copy
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder

# They are hashed as a run ends, which these keep to some tens of milliseconds.
MAX_FILE_BYTES = 4 * MIB
MAX_TOTAL_BYTES = 32 * MIB
MAX_FILES = 200
_MAX_ENTRIES = 10_000  # so that a dataset in output/ holds nothing up


class ResultFiles(NamedTuple):
    """Paths as records give them, the shallowest first."""

    within_limits: list[str]
    over_limits: list[str]


def result_files(run: RunFolder, checkpoints: Iterable[Checkpoint]) -> ResultFiles:
    """Those that are there now. Links, and hidden, temporary or empty files, do not count."""
    saved = {path for c in checkpoints for path in (named_path(c), *file_hashes(c))}
    found, total_bytes = ResultFiles([], []), 0
    for entry in islice(_entries(run, saved), _MAX_ENTRIES):
        with suppress(OSError):
            stat = entry.stat(follow_symlinks=False)
            is_file = entry.is_file(follow_symlinks=False) and stat.st_size
            if not is_file or is_copy(entry.path, stat.st_mtime_ns):
                continue
            fits = stat.st_size <= min(MAX_FILE_BYTES, MAX_TOTAL_BYTES - total_bytes)
            if fits and len(found.within_limits) < MAX_FILES:
                found.within_limits.append(run.recorded(entry.path))
                total_bytes += stat.st_size
            else:
                found.over_limits.append(run.recorded(entry.path))
    return found


def result_hashes(run: RunFolder, checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
    """The SHA-256 of each that is within the limits and can be read."""
    hashes = {}
    for path in result_files(run, checkpoints).within_limits:
        with suppress(OSError, Changed):
            hashes[path] = hash_file(run.resolve(path))
    return hashes


def _entries(run: RunFolder, skipped: set[str]) -> Iterator[os.DirEntry[str]]:
    folders = deque([str(run.output_dir)])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as listing:
            for entry in sorted(islice(listing, _MAX_ENTRIES), key=lambda entry: entry.name):
                is_hidden = entry.name.startswith(".") or entry.name.endswith(".tmp")
                if not is_hidden and run.recorded(entry.path) not in skipped:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry
