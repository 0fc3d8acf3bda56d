"""Where a run's logs may be, and a search of those places that a dataset cannot swamp."""

import heapq
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from guard.metrics import trainer_state
from guard.runs.lookup import RUNS_DIR_NAME

_MOST_WORDS = 256  # a shell can expand a glob to thousands
_ENTRIES_A_ROOT = 6000
_ENTRIES_A_FOLDER = 1000
_ENTRIES_A_STAT_COSTS = 3
_DEEPEST = 6
_USUAL = re.compile(
    r"log|^tb|tensorboard|run|out|result|exp|work_?dir|summar|metric|checkpoint|ckpt|save|train",
    re.IGNORECASE,
)
_FOREIGN = re.compile(
    rf"\..*|{RUNS_DIR_NAME}|\d{{8}}-\d{{6}}__.*|site-packages|node_modules|__pycache__|v?env|wandb"
)


def mentioned(command: Sequence[str], cwd: str) -> list[str]:
    """What each argument would name if it were a path, short of the folders that hold `cwd`."""
    words = (word for argument in command[1:] for word in (argument, *argument.split()))
    values = (word.rpartition("=")[2] for word in islice(words, _MOST_WORDS))
    paths = (
        os.path.realpath(os.path.join(cwd, os.path.expanduser(value)))
        for value in dict.fromkeys(values)
        if value and value[0] != "-" and "\0" not in value and len(value) < 1024
    )
    return [path for path in dict.fromkeys(paths) if not holds(path, cwd)]


def holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def is_event_file(name: str) -> bool:
    return ".tfevents." in name and not name.endswith(".profile-empty")


def search(places: Iterable[str], cwd: str, since_s: float) -> Iterator[tuple[str, float]]:
    """Each file that may hold metrics, with when it was last written.

    Around the places and in `cwd`, only folders that are new or have a usual name are entered.
    """
    seen: set[str] = set()
    roots = list(dict.fromkeys(places))
    for root in roots:
        if os.path.isdir(root):
            yield from _walk(root, since_s, seen, choosy=root == cwd)
        elif _is_candidate(os.path.basename(root)) and os.path.isfile(root):
            yield root, os.path.getmtime(root)
    nearby = (os.path.dirname(root) for root in roots if os.path.isdir(root))
    for root in (*(folder for folder in nearby if not holds(folder, cwd)), cwd):
        if not _FOREIGN.fullmatch(os.path.basename(root)) or root == cwd:
            yield from _walk(root, since_s, seen, choosy=True)


def _walk(
    root: str, since_s: float, seen: set[str], *, choosy: bool
) -> Iterator[tuple[str, float]]:
    """The most lately changed folders go first, so old experiments are what the budget cuts."""
    queue = [(0.0, 0, root)]
    allowance = _ENTRIES_A_ROOT
    while queue and allowance > 0:
        _, depth, folder = heapq.heappop(queue)
        if folder in seen:
            continue
        seen.add(folder)
        for entry in _entries(folder):
            allowance -= 1
            try:
                if _is_candidate(entry.name) and entry.is_file():
                    allowance -= _ENTRIES_A_STAT_COSTS
                    yield entry.path, entry.stat().st_mtime
                elif entry.is_dir() and depth < _DEEPEST and not _FOREIGN.fullmatch(entry.name):
                    allowance -= _ENTRIES_A_STAT_COSTS
                    changed_s = entry.stat().st_mtime
                    if _USUAL.search(entry.name):
                        path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                        heapq.heappush(queue, (-max(changed_s, since_s), depth + 1, path))
                    elif (changed_s >= since_s or depth or not choosy) and not entry.is_symlink():
                        heapq.heappush(queue, (-changed_s, depth + 1, entry.path))
            except OSError:
                continue  # gone, or closed to us


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from islice(entries, _ENTRIES_A_FOLDER)


def _is_candidate(name: str) -> bool:
    return (
        name == trainer_state.NAME or is_event_file(name) or name.lower().endswith((".csv", ".tsv"))
    )
