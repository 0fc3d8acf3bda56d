"""The directory walk behind every search for a run's files, and the folders that it skips.

A project may hold a dataset of millions of files. So a walk has a budget, counted in directory
entries, and visits the most promising folders first.
"""

import heapq
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from guard.core.paths import within
from guard.runs.lookup import is_run
from guard.runs.run import RUNS_DIR_NAME

PathTest = Callable[[str], bool]

_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_RUN_ID = re.compile(r"\d{8}-\d{6}__")


def _never(path: str) -> bool:
    return False


class SkipList:
    """The folders that a search leaves out: hidden ones, installed packages and runs' folders.

    `also` adds folders to the list, and `except_hidden` takes hidden ones off it.
    """

    def __init__(
        self, runs_dir: Path, *, also: PathTest = _never, except_hidden: PathTest = _never
    ) -> None:
        self._runs_dir = os.path.realpath(runs_dir)
        self._also = also
        self._except_hidden = except_hidden

    def skips(self, folder: str) -> bool:
        parent, name = os.path.split(folder)
        if self.is_excluded(folder) or name == RUNS_DIR_NAME or _RUN_ID.match(name):
            return True
        return parent == self._runs_dir and is_run(folder)

    def is_excluded(self, folder: str) -> bool:
        """Whether the folder is skipped for a reason other than that it holds runs."""
        name = os.path.basename(folder)
        is_hidden = name.startswith(".") and not self._except_hidden(folder)
        return is_hidden or name in _PACKAGE_FOLDERS or self._also(folder)

    def resolve(self, folder: str, *, is_link: bool) -> str | None:
        """The folder's real path; None if it is skipped, or is a link to a folder above itself."""
        if self.skips(folder):
            return None
        target = os.path.realpath(folder) if is_link else folder
        return None if target != folder and within(folder, target) else target


class QueuedFolder(NamedTuple):
    priority: float  # the lowest is visited first
    depth: int  # 0 for a top
    order: int
    path: str


class Walk:
    """Visits each folder once, by priority and then breadth first.

    `files` is the whole walk. A caller that sets priorities iterates instead, lists each folder
    with `open`, and queues the subfolders that it wants with `enter`. Walks that are given the same
    `seen` do not repeat each other's folders.
    """

    def __init__(
        self, tops: Iterable[str], *, budget: float = math.inf, seen: set[str] | None = None
    ) -> None:
        self._order = count()
        self._queue = [QueuedFolder(0.0, 0, next(self._order), top) for top in tops]
        self._budget = budget
        self._seen = set() if seen is None else seen

    def __iter__(self) -> Iterator[QueuedFolder]:
        while self._queue:
            if (folder := heapq.heappop(self._queue)).path not in self._seen:
                yield folder

    def open(
        self, folder: QueuedFolder, limit: int | None = None, *, is_free: bool = False
    ) -> Iterator[os.DirEntry[str]] | None:
        """Up to `limit` of the folder's entries, charged to the budget unless `is_free`.

        None if the budget is spent, or the folder is a Python environment below a top.
        """
        if (self._budget <= 0 and not is_free) or (folder.depth and is_environment(folder.path)):
            return None
        self._seen.add(folder.path)
        entries = list_folder(folder.path, limit)
        return entries if is_free else self._charged(entries)

    def enter(self, parent: QueuedFolder, path: str, priority: float = 0.0) -> None:
        folder = QueuedFolder(priority, parent.depth + 1, next(self._order), path)
        heapq.heappush(self._queue, folder)

    def charge(self, entries: int) -> None:
        """Take other work, such as a stat, out of the budget."""
        self._budget -= entries

    def files(
        self,
        skip_list: SkipList,
        *,
        is_leaf: PathTest = _never,
        follow_links: bool = False,
        on_folder: Callable[[], object] = lambda: None,
    ) -> Iterator[os.DirEntry[str]]:
        """Every file, and every folder whose real path `is_leaf`. Such a folder is not entered."""
        for folder in self:
            on_folder()
            limit = None if self._budget == math.inf else int(self._budget)
            for entry in self.open(folder, limit) or ():
                with suppress(OSError):  # a loop of links, or deleted meanwhile
                    if not entry.is_dir(follow_symlinks=follow_links):
                        yield entry
                    elif path := skip_list.resolve(entry.path, is_link=entry.is_symlink()):
                        if is_leaf(path):
                            yield entry
                        else:
                            self.enter(folder, path)

    def _charged(self, entries: Iterator[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
        for entry in entries:
            self._budget -= 1
            yield entry


def list_folder(folder: str, limit: int | None) -> Iterator[os.DirEntry[str]]:
    """Up to `limit` entries; none if the folder is gone or unreadable."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from islice(entries, limit)


def is_environment(folder: str) -> bool:
    return any(os.access(f"{folder}/{marker}", os.F_OK) for marker in _ENVIRONMENT_MARKERS)
