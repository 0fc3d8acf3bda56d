"""Scans of the folders where a run's checkpoints may be, which also set the inotify watches."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from guard.checkpoints.grouping import CheckpointKey, Grouping
from guard.core.paths import within
from guard.runs.run import is_agents_file
from guard.watch.inotify import FileEvents
from guard.watch.walk import SkipList, Walk, list_folder
from guard.watch.window import AttemptWindow

# A scan yields None now and then, so that its caller can suspend it.
Scan = Iterator[CheckpointKey | None]

# A folder that has changed since the attempt began is listed in full. An unchanged one has no new
# entry, so a scan may skim it. These bound the entries read in unchanged folders, under each root.
_UNCHANGED_BUDGET = 20_000
_FOLDER_COST = 10
_MIN_ENTRIES_PER_FOLDER = 200

_MAX_ROOTS = 128
_MAX_SAVE_FOLDERS = 64


class Scanner:
    """Searches *roots* to any depth, and lists *save folders*, where checkpoints were seen.

    `first_ns` is the start of the run's first attempt, whose files may since have been renamed.
    """

    def __init__(
        self,
        roots: Iterable[str],
        grouping: Grouping,
        window: AttemptWindow,
        events: FileEvents,
        first_ns: int,
        runs_dir: Path,
    ) -> None:
        self._roots = dict.fromkeys(roots)
        self._grouping = grouping
        self._window = window
        self._events = events
        self._first_ns = first_ns
        self._skip_list = SkipList(runs_dir, also=grouping.ignores)
        self.save_folders: dict[str, None] = {}  # least recently used first

    def add_root(self, root: str) -> bool:
        """True if the root is new, and there was room for it."""
        is_added = root not in self._roots and len(self._roots) < _MAX_ROOTS
        if is_added:
            self._roots[root] = None
        return is_added

    def add_save_folder(self, folder: str) -> bool:
        """Watch a folder that a checkpoint is being saved in. True if it was not known."""
        is_new = folder not in self.save_folders
        self.save_folders.pop(folder, None)
        self.save_folders[folder] = None
        if len(self.save_folders) > _MAX_SAVE_FOLDERS:
            del self.save_folders[next(iter(self.save_folders))]
        if not self._events.watch(folder):
            self._events.watch_temporarily(folder)
        return is_new

    def covers(self, folder: str) -> bool:
        """Whether scans of the roots reach the folder."""
        root = self._root_of(folder)
        return root is not None and not any(map(self._skip_list.skips, _paths_down(root, folder)))

    def key_of(
        self, path: str, *, is_folder: bool = False, anywhere: bool = False
    ) -> CheckpointKey | None:
        """The checkpoint that `path` is, or is part of. With `anywhere`, even outside the roots."""
        if is_agents_file(path):
            return None
        root = self._root_of(path)
        steps = _paths_down(root or "/", path)
        folders = steps if is_folder else steps[:-1]
        top = next((f for f in folders[-4:] if self._grouping.is_checkpoint_folder(f)), None)
        key = CheckpointKey(top) if top else None if is_folder else self._grouping.key_of_file(path)
        if key is None or (top and self._grouping.ignores(top)):
            return None
        if os.path.dirname(top or path) in self.save_folders:
            return key
        above = folders[: folders.index(top)] if top else folders
        if anywhere:
            return None if any(map(self._skip_list.is_excluded, above)) else key
        return key if root and not any(map(self._skip_list.skips, above)) else None

    def scan_all(self) -> Scan:
        seen: set[str] = set()
        for root in filter(os.path.isdir, self._roots):  # at once, however long the scan takes
            self._events.watch(root, always=True)
        for root in list(self._roots):
            yield from self._scan_root(root, seen)
        for folder in list(self.save_folders):
            if folder not in seen:
                yield from self.scan_save_folder(folder)

    def scan_save_folder(self, folder: str) -> Scan:
        self._events.watch(folder)
        with suppress(OSError):
            yield from self._scan_entries(list_folder(folder, self._entry_limit(folder, 1.0)), [])

    def scan_changed(self, folder: str) -> Scan:
        """Scan a folder that has just appeared or gone, and any roots inside it."""
        for root in [root for root in self._roots if within(root, folder)]:
            yield from self._scan_root(root, set())
        if folder not in self._roots and self.covers(folder) and os.path.isdir(folder):
            target = self._follow(folder)
            if target and self._grouping.is_checkpoint_folder(target):
                yield CheckpointKey(target)
            elif target:
                yield from self._scan_tree(target, set(), is_new=True)

    def _scan_root(self, root: str, seen: set[str]) -> Scan:
        nearest = root  # watching the nearest folder that exists shows when the root is created
        while not os.path.isdir(nearest):
            nearest = os.path.dirname(nearest)
        self._events.watch(nearest, always=True)
        if os.path.isdir(root):
            self._events.watch(root, always=True)
            yield from self._scan_tree(root, seen, is_new=False)
        elif os.path.isfile(root):
            yield self._grouping.key_of_file(root)

    def _scan_tree(self, top: str, seen: set[str], *, is_new: bool) -> Scan:
        """Walk from `top`, visiting first the folders with the largest share of the budget.

        Subfolders split their parent's share equally, so a dataset's many folders come last.
        """
        walk = Walk([top], budget=_UNCHANGED_BUDGET, seen=seen)
        for folder in walk:
            share = -folder.priority if folder.depth else 1.0
            try:
                limit = self._entry_limit(folder.path, share)
            except OSError:
                continue  # gone, or unreadable
            has_changed = limit is None
            if (entries := walk.open(folder, limit, is_free=has_changed)) is None:
                yield None
                continue
            if not self._events.watch(folder.path) and is_new and has_changed:
                self._events.watch_temporarily(folder.path)
            subfolders: list[str] = []
            yield from self._scan_entries(entries, subfolders)
            if not has_changed:
                walk.charge(_FOLDER_COST)
            for subfolder in sorted(subfolders):
                walk.enter(folder, subfolder, priority=-share / len(subfolders))

    def _entry_limit(self, folder: str, share: float) -> int | None:
        """How many entries to read; None, for all, if the folder changed during the attempt."""
        if os.stat(folder).st_ctime_ns >= self._window.since_ns:
            return None
        return max(_MIN_ENTRIES_PER_FOLDER, int(_UNCHANGED_BUDGET * share / 4))

    def _scan_entries(self, entries: Iterator[os.DirEntry[str]], subfolders: list[str]) -> Scan:
        """Yield the checkpoints among a folder's entries, and append to `subfolders` the rest."""
        for count, entry in enumerate(entries, 1):
            try:
                if entry.is_dir():
                    yield self._folder_entry(entry, subfolders)
                elif self._grouping.is_checkpoint_file(entry.path):
                    yield self._file_entry(entry)
                elif count % 1000 == 0:
                    yield None
            except OSError:
                pass  # gone, or a broken link
        yield None

    def _folder_entry(self, entry: os.DirEntry[str], subfolders: list[str]) -> CheckpointKey | None:
        path = self._follow(entry.path) if entry.is_symlink() else entry.path
        if path is None or self._skip_list.skips(entry.path):
            return None
        if path not in self._roots and self._grouping.is_checkpoint_folder(path):
            return CheckpointKey(path)
        subfolders.append(path)
        return None

    def _follow(self, folder: str) -> str | None:
        """The real path of a folder that may be a link; None if it is not to be searched."""
        target = self._skip_list.resolve(folder, is_link=True)
        if target is None or (target != folder and self._skip_list.skips(target)):
            return None
        if self._root_of(target) is None and not self._grouping.is_checkpoint_folder(target):
            self.add_root(target)  # so that events from there count
        return target

    def _file_entry(self, entry: os.DirEntry[str]) -> CheckpointKey | None:
        if entry.stat().st_ctime_ns < min(self._first_ns, self._window.since_ns):
            return None
        if entry.is_symlink():
            return self.key_of(os.path.realpath(entry.path), anywhere=True)
        return self._grouping.key_of_file(entry.path)

    def _root_of(self, path: str) -> str | None:
        """The nearest root that is `path` or contains it."""
        while path not in self._roots:
            if path == "/":
                return None
            path = os.path.dirname(path)
        return path


def _paths_down(root: str, path: str) -> list[str]:
    """Each path on the way down from `root` to `path`, without `root` itself."""
    steps = []
    while path != root:
        steps.append(path)
        path = os.path.dirname(path)
    return steps[::-1]
