"""Where a run's checkpoints may be, and scans of those places that a dataset cannot swamp.

Where a run's logs may be, and a search of those places that a dataset cannot swamp.
"""

import heapq
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Protocol

from guard.core.paths import within
from guard.runs.lookup import is_run
from guard.runs.run import RUNS_DIR_NAME
from guard.watch.inotify import FileEvents
from guard.watch.window import Window

# A scan yields None now and then, so that its caller can put it aside.
Scan = Iterator[str | None]

_ENVIRONMENT_NAMES = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_RUN_ID = re.compile(r"\d{8}-\d{6}__")

# A folder that has not changed since the run began has no new entry, so a scan can afford to
# skim it. These bound what it spends on such folders under each root.
_OLD_ENTRIES = 20_000
_ENTRIES_A_FOLDER_COSTS = 10
_FEWEST_ENTRIES = 200
_MAX_ROOTS = 128
_MAX_HOMES = 64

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


class Rules(Protocol):
    def ignores(self, path: str) -> bool: ...
    def is_checkpoint_file(self, path: str) -> bool: ...
    def is_checkpoint_folder(self, path: str) -> bool: ...
    def of_file(self, path: str) -> str | None: ...


class Scanner:
    """Roots are searched to any depth. Homes, where a checkpoint was seen, are only listed."""

    def __init__(
        self,
        roots: Iterable[str],
        units: Rules,
        window: Window,
        events: FileEvents,
        first_ns: int,
        runs_dir: str,
    ) -> None:
        """`first_ns` is the start of the first attempt, whose files may since have been renamed."""
        self._first_ns = first_ns
        self._runs_dir = runs_dir
        self._roots = dict.fromkeys(roots)
        self.homes: dict[str, None] = {}
        self._units = units
        self._window = window
        self._events = events

    def add_root(self, root: str) -> bool:
        new = root not in self._roots and len(self._roots) < _MAX_ROOTS
        if new:
            self._roots[root] = None
        return new

    def add_home(self, folder: str) -> bool:
        """Note that a checkpoint is being saved here. True if that is news."""
        new = self.homes.pop(folder, True) is not None
        self.homes[folder] = None
        if len(self.homes) > _MAX_HOMES:
            del self.homes[next(iter(self.homes))]
        if not self._events.watch(folder):
            self._events.watch_awhile(folder)
        return new

    def covers(self, folder: str) -> bool:
        """Whether scans of the roots reach the folder."""
        root = self._root_of(folder)
        return root is not None and not any(map(self._skips, _descent(root, folder)))

    def unit_of(self, path: str, *, is_folder: bool = False, anywhere: bool = False) -> str | None:
        """The unit that `path` is, or is part of. With `anywhere`, even outside known places."""
        root = self._root_of(path)
        steps = _descent(root or "/", path)
        folders = steps if is_folder else steps[:-1]
        top = next((f for f in folders[-4:] if self._units.is_checkpoint_folder(f)), None)
        unit = top or (None if is_folder else self._units.of_file(path))
        if unit is None or self._units.ignores(unit):
            return None
        if os.path.dirname(top or path) in self.homes:
            return unit
        above = folders[: folders.index(top)] if top else folders
        if anywhere:
            return None if any(map(self._is_private, above)) else unit
        return unit if root and not any(map(self._skips, above)) else None

    def scan_all(self) -> Scan:
        seen: set[str] = set()
        for root in filter(os.path.isdir, self._roots):  # at once, however long the scan takes
            self._events.watch(root, always=True)
        for root in list(self._roots):
            yield from self._scan_root(root, seen)
        for home in list(self.homes):
            if home not in seen:
                yield from self.scan_home(home)

    def scan_home(self, home: str) -> Scan:
        self._events.watch(home)
        with suppress(OSError):
            yield from self._list(home, self._limit(os.stat(home), 1), [])

    def scan_changed(self, folder: str) -> Scan:
        """Search a folder that has just come or gone, and the roots that came or went with it."""
        for root in [root for root in self._roots if within(root, folder)]:
            yield from self._scan_root(root, set())
        above = self._root_of(folder)
        if above and above != folder and not any(map(self._skips, _descent(above, folder))):
            target = self._enter(folder) if os.path.isdir(folder) else None
            if target and self._units.is_checkpoint_folder(target):
                yield target
            elif target:
                yield from self._scan(target, set(), is_new=True)

    def _scan_root(self, root: str, seen: set[str]) -> Scan:
        nearest = root
        while not os.path.isdir(nearest):
            nearest = os.path.dirname(nearest)
        self._events.watch(nearest, always=True)
        if os.path.isdir(root):
            self._events.watch(root, always=True)
            yield from self._scan(root, seen, is_new=False)
        elif os.path.isfile(root):
            yield self._units.of_file(root)

    def _scan(self, top: str, seen: set[str], *, is_new: bool) -> Scan:
        """Folders share their parent's claim on the scan, so a dataset's many have the least."""
        queue = [(-1.0, top)]
        allowance = _OLD_ENTRIES
        while queue:
            claim, folder = heapq.heappop(queue)
            if folder in seen:
                continue
            subfolders: list[str] = []
            try:
                limit = self._limit(os.stat(folder), -claim)
                if limit and allowance <= 0:
                    yield None
                    continue
                if folder != top and _is_environment(folder):
                    continue
                seen.add(folder)
                if not self._events.watch(folder) and is_new and not limit:
                    self._events.watch_awhile(folder)
                count = yield from self._list(folder, limit, subfolders)
            except OSError:
                continue  # gone, or closed to us
            if limit:
                allowance -= count + _ENTRIES_A_FOLDER_COSTS
            for subfolder in subfolders:
                heapq.heappush(queue, (claim / len(subfolders), subfolder))

    def _limit(self, folder: os.stat_result, claim: float) -> int | None:
        if folder.st_ctime_ns >= self._window.since_ns:
            return None
        return max(_FEWEST_ENTRIES, int(_OLD_ENTRIES * claim / 4))

    def _list(
        self, folder: str, limit: int | None, subfolders: list[str]
    ) -> Generator[str | None, None, int]:
        """Yield the folder's recent units, collect its subfolders, and count its entries."""
        count = 0
        with os.scandir(folder) as entries:
            for count, entry in enumerate(entries, 1):
                try:
                    if entry.is_dir():
                        yield self._folder_entry(entry, subfolders)
                    elif self._units.is_checkpoint_file(entry.path):
                        yield self._file_entry(entry)
                    elif count % 1000 == 0:
                        yield None
                except OSError:
                    pass  # gone, or a broken link
                if count == limit:
                    break
        yield None
        return count

    def _folder_entry(self, entry: os.DirEntry[str], subfolders: list[str]) -> str | None:
        path = self._enter(entry.path) if entry.is_symlink() else entry.path
        if path is None or self._skips(entry.path):
            return None
        if path not in self._roots and self._units.is_checkpoint_folder(path):
            return path
        subfolders.append(path)
        return None

    def _enter(self, folder: str) -> str | None:
        """Where a folder that may be a link really is, if that is a place to search."""
        if self._skips(folder):
            return None
        target = os.path.realpath(folder)
        if target != folder and (within(folder, target) or self._skips(target)):
            return None
        if self._root_of(target) is None and not self._units.is_checkpoint_folder(target):
            self.add_root(target)  # so that events from there count
        return target

    def _file_entry(self, entry: os.DirEntry[str]) -> str | None:
        if entry.stat().st_ctime_ns < min(self._first_ns, self._window.since_ns):
            return None
        if entry.is_symlink():
            return self.unit_of(os.path.realpath(entry.path), anywhere=True)
        return self._units.of_file(entry.path)

    def _root_of(self, path: str) -> str | None:
        while path not in self._roots:
            if path == "/":
                return None
            path = os.path.dirname(path)
        return path

    def _skips(self, folder: str) -> bool:
        above, name = os.path.split(folder)
        if self._is_private(folder) or name == RUNS_DIR_NAME or _RUN_ID.match(name):
            return True
        return above == self._runs_dir and is_run(folder)

    def _is_private(self, folder: str) -> bool:
        name = os.path.basename(folder)
        return name.startswith(".") or name in _ENVIRONMENT_NAMES or self._units.ignores(folder)


def _descent(root: str, path: str) -> list[str]:
    """Each path on the way from `root`, left out, down to `path`."""
    steps = []
    while path != root:
        steps.append(path)
        path = os.path.dirname(path)
    return steps[::-1]


def _is_environment(folder: str) -> bool:
    return any(os.access(f"{folder}/{sign}", os.F_OK) for sign in _ENVIRONMENT_SIGNS)


def holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def search(
    places: Iterable[str], cwd: str, since_s: float, matches: Callable[[str], bool]
) -> Iterator[tuple[str, float]]:
    """Each file that may hold metrics, with when it was last written.

    Around the places and in `cwd`, only folders that are new or have a usual name are entered.
    """
    seen: set[str] = set()
    roots = list(dict.fromkeys(places))
    for root in roots:
        if os.path.isdir(root):
            yield from _walk(root, since_s, seen, matches, choosy=root == cwd)
        elif matches(os.path.basename(root)) and os.path.isfile(root):
            yield root, os.path.getmtime(root)
    nearby = (os.path.dirname(root) for root in roots if os.path.isdir(root))
    for root in (*(folder for folder in nearby if not holds(folder, cwd)), cwd):
        if not _FOREIGN.fullmatch(os.path.basename(root)) or root == cwd:
            yield from _walk(root, since_s, seen, matches, choosy=True)


def _walk(
    root: str, since_s: float, seen: set[str], matches: Callable[[str], bool], *, choosy: bool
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
                if matches(entry.name) and entry.is_file():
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
