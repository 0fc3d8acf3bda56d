"""Watching a tree's saves while it is being stopped.

A stop looks for itself, since the tracker may be short of CPU, and the keeper has none.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from guard.checkpoints.names import is_checkpoint_folder, is_part_of_a_save, matches
from guard.process.running_clock import RunningClock, cpu_share
from guard.process.save_wait import FileState, Look, Patience, SaveWait
from guard.process.tree import Tree
from guard.watch.open_files import being_written

_POLL_S = 0.05
_LOOK_TIMEOUT_S = 5.0  # the disk may hang
_ENTRIES_PER_TOP, _ENTRIES_PER_FOLDER = 10_000, 2_000
_SEARCH_SHARE = 0.25  # of the time
_RECENT_CHECKPOINTS = 8


class SaveWatcher:
    """Feeds the present `SaveWait` with looks, which a thread takes. No method blocks.

    It says that a save has ended only on a look at the paused tree, so that no new save can begin
    between that look and a signal.
    """

    def __init__(
        self, tree: Tree, clock: RunningClock, finder: "SaveFinder", patience: Patience
    ) -> None:
        self._tree, self._clock, self._finder = tree, clock, finder
        self._looks: deque[tuple[float, Look]] = deque()  # each with its `_asked_at_s`
        self._logs: set[str] = set()
        self._asked_at_s = time.monotonic()  # a verdict needs a search that began after this
        self._is_answered = False
        self._paused_s: float | None = None
        self._cpu_share = 1.0
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self.wait = SaveWait(clock.now_s, patience, self._logs, finder.patterns)
        self.is_tree_paused = True  # as it may be, by a limit

    def start_wait(self, patience: Patience, *, paused_s: float | None = None) -> None:
        """Begin a new wait. With `paused_s`, it may begin in a gap: see `SaveWait.look_back`."""
        self.wait = SaveWait(self._clock.now_s, patience, self._logs, self._finder.patterns)
        self._paused_s, self._cpu_share = paused_s, cpu_share(self._tree.members())
        self._ask()

    def pause_tree(self) -> None:
        self._tree.pause()
        self.is_tree_paused = True
        self._ask()

    def unpause_tree(self, except_for: Collection[int]) -> None:
        if self.is_tree_paused:
            self._tree.unpause(except_for)
        self.is_tree_paused = False

    def observe(self) -> None:
        """Take in the looks that have been made."""
        if self._thread is None:  # not sooner, as a script mostly leaves nothing to stop
            self._thread = threading.Thread(target=self._look_until_closed, daemon=True)
            self._thread.start()
        while self._looks:
            asked_at_s, look = self._looks.popleft()
            if asked_at_s != self._asked_at_s:
                continue
            if self._paused_s is not None:
                self.wait.look_back(look, self._paused_s, self._cpu_share)
            self.wait.observe(look, self._clock.now_s)
            self._paused_s, self._is_answered = None, True

    def is_under_way(self, *, is_unfinished: bool) -> bool | None:
        """Whether a save is under way, or None if that is not yet known. It may pause the tree."""
        if not self._is_answered and time.monotonic() - self._asked_at_s < _LOOK_TIMEOUT_S:
            return None
        if self.wait.is_under_way(self._clock.now_s, is_unfinished=is_unfinished):
            return True
        if self.is_tree_paused:
            return False
        self.pause_tree()
        return None

    def close(self) -> None:
        self._closing.set()

    def _ask(self) -> None:
        self._asked_at_s, self._is_answered = time.monotonic(), False

    def _look_until_closed(self) -> None:
        while not self._closing.is_set():
            asked_at_s = self._asked_at_s
            look = self._finder.look(self._tree, search_since_s=asked_at_s)
            self._looks.append((asked_at_s, look))
            self._closing.wait(_POLL_S)


class SaveFinder:
    """Finds a tree's open saves and, as often as is cheap, the closed ones where it may save."""

    def __init__(self, run_path: Path, patterns: Sequence[str], ignore: Sequence[str]) -> None:
        self._run_path, self.patterns, self._ignore = run_path, patterns, ignore
        self._folders: dict[str, None] | None = None  # where the run is known to save
        self._searched_at_s = self._search_due_s = -math.inf

    def look(self, tree: Tree, *, search_since_s: float) -> Look:
        """It searches the disk if that is due, or if it has not since `search_since_s`."""
        began_s, pids, files = time.monotonic(), tree.pids(), {}
        writers = {path: pid for pid in pids for path in being_written([pid], self._is_save)}
        if self._folders is None:
            self._folders = dict.fromkeys(self._recorded_folders())
        self._folders |= dict.fromkeys(map(os.path.dirname, writers))
        paths = list(writers)
        if self._searched_at_s < search_since_s or began_s >= self._search_due_s:
            paths += self._search([*self._folders, *_places_of(pids)])
            self._searched_at_s = began_s
            self._search_due_s = began_s + (time.monotonic() - began_s) / _SEARCH_SHARE
        for path in paths:
            with suppress(OSError):
                found = os.stat(path)
                files[path] = FileState(found.st_size, found.st_mtime)
        return Look(writers, files, time.time())

    def _is_save(self, path: str) -> bool:
        is_snapshot = path.startswith(f"{self._run_path}/snapshots/")  # its request waits for it
        is_save = is_part_of_a_save(path, self.patterns) and not matches(path, self._ignore)
        return is_save and not is_snapshot

    def _recorded_folders(self) -> Iterator[str]:
        from guard.core.errors import GuardError
        from guard.runs.checkpoints import recorded_checkpoints
        from guard.runs.run import RunFolder

        run = RunFolder(self._run_path)
        yield str(run.output_dir)
        with suppress(GuardError, OSError):
            manifest = run.read_manifest()
            for checkpoint in recorded_checkpoints(run, manifest)[-_RECENT_CHECKPOINTS:]:
                yield str(run.resolve(checkpoint.path).parent)
            yield from manifest.search.watch

    def _search(self, tops: list[str]) -> Iterator[str]:
        from guard.watch.walk import SkipList, Walk

        skip_list = SkipList(self._run_path.parent, also=lambda path: matches(path, self._ignore))
        seen: set[str] = set()
        for top in map(os.path.realpath, tops):
            walk = Walk([top], budget=_ENTRIES_PER_TOP, seen=seen)
            for folder in walk:
                for entry in walk.open(folder, _ENTRIES_PER_FOLDER) or ():
                    if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                        yield from filter(self._is_save, [entry.path])
                    elif path := skip_list.resolve(entry.path, is_link=entry.is_symlink()):
                        walk.enter(folder, path)


def _places_of(pids: list[int]) -> list[str]:
    """The folders that these processes name in their arguments, and their working directories."""
    from guard.command.places import named_by_processes

    places = named_by_processes(pids, is_checkpoint_folder)
    for pid in pids:
        with suppress(OSError):
            places.append(os.readlink(f"/proc/{pid}/cwd"))
    return list(dict.fromkeys(places))
