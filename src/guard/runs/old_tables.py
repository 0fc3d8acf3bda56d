"""Where the CSV files near a run ended just before its child started.

A script may append to an old log at once, before the tracker has searched for logs, and nothing
would then tell the old rows from its own. This look delays the child, so it imports nothing new
and stops after a few folders. The tracker's search covers the rest.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from guard.core import jsonio
from guard.runs.run import RUNS_DIR_NAME, RunFolder

SUFFIXES = (".csv", ".tsv")
USUAL_LOG_FOLDER = re.compile(
    r"(?i)log|^tb|tensorboard|run|out|result|exp|work_?dir|summar|metric|hist|checkpoint|ckpt|save"
    r"|train"
)
MARK_BYTES = 256  # at a table's end, by which to tell later whether it was only appended to

_MAX_FOLDERS = 32
_MAX_ENTRIES_PER_FOLDER = 200
_MAX_CPU_S = 0.002
_MAX_TABLES = 32
_MAX_ARGUMENTS = 32

Ends = dict[str, tuple[int, bytes]]  # by path: the size, and the last bytes


def look(run: RunFolder, cwd: str, command: list[str], watched: list[str]) -> Ends:
    """The tables in what the arguments name, in `cwd`, in `watched` and in the run's output/."""
    values = (word.rpartition("=")[2] for word in command[1:] if "=" in word or word[:1] != "-")
    named = [os.path.join(cwd, value) for value in islice(values, _MAX_ARGUMENTS)]
    folders = [cwd, *filter(os.path.isdir, [*watched, str(run.output_dir), *named])]
    files = [path for path in named if path.lower().endswith(SUFFIXES)]
    ends = {}
    for path in [*files, *islice(_tables_in(folders), _MAX_TABLES)]:
        if os.path.isfile(path):
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(max(0, size - MARK_BYTES))
                ends[path] = size, file.read(min(size, MARK_BYTES))
    return ends


def _tables_in(tops: Iterable[str]) -> Iterator[str]:
    """Breadth first, with the folders that have a usual name for logs, and those in them, first."""
    likely, others = list(dict.fromkeys(tops)), list[str]()
    end_s = time.thread_time() + _MAX_CPU_S
    plain = set(likely[:1])  # the working directory, and its unlikely subfolders
    for _ in range(_MAX_FOLDERS):
        if not (likely or others) or time.thread_time() > end_s:
            return
        folder = (likely or others).pop(0)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MAX_ENTRIES_PER_FOLDER):
                name = entry.name.lower()
                if name.endswith(SUFFIXES):
                    yield entry.path
                elif name.startswith((".", "data", RUNS_DIR_NAME)) or not entry.is_dir():
                    continue
                elif folder not in plain or USUAL_LOG_FOLDER.search(name):
                    likely.append(entry.path)
                else:
                    others.append(entry.path)
                    plain.add(entry.path)


def write(run: RunFolder, attempt: int, ends: Ends) -> None:
    """Leave what `look` found for the tracker. It never raises."""
    if ends:
        from zlib import crc32

        marks = {os.path.realpath(path): (size, crc32(end)) for path, (size, end) in ends.items()}
        with suppress(OSError):
            _file(run).write_bytes(jsonio.encode((attempt, marks)))


def read(run: RunFolder, attempt: int) -> dict[str, tuple[int, int]]:
    """By real path, each table's size before that attempt, and the CRC-32 of its last bytes."""
    with suppress(OSError, ValueError):
        data = _file(run).read_bytes()
        number, marks = jsonio.decode(data, tuple[int, dict[str, tuple[int, int]]])
        if number == attempt:
            return marks
    return {}


def _file(run: RunFolder) -> Path:
    return run.path / ".old-tables.json"
