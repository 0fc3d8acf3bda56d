"""Finding the log files that may hold a run's metrics, and telling which of them are its own."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from guard.command.places import mentioned_paths
from guard.core import procfs
from guard.core.clock import epoch_ns
from guard.core.paths import within
from guard.runs.lookup import all_runs
from guard.runs.old_tables import USUAL_LOG_FOLDER
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.watch.changes import file_version
from guard.watch.open_files import open_for_writing
from guard.watch.ownership import (
    ManifestOutline,
    Owner,
    Ownership,
    RunPlaces,
    run_pids,
)
from guard.watch.walk import SkipList, Walk

# In directory entries.
_BUDGET_PER_ROOT = 6000
_MAX_ENTRIES_PER_FOLDER = 1000
_STAT_COST = 3

_MAX_DEPTH = 6
_EVENT_FILE_PID = re.compile(r"\.tfevents\.\d+\..*?\.(\d+)\.\d+(?:\.v2)?$")


class LogSearch:
    """One search for the files whose names `matches` accepts, in an attempt begun at `since_s`."""

    def __init__(
        self, run: RunFolder, cwd: str, since_s: float, matches: Callable[[str], bool]
    ) -> None:
        self._cwd, self._since_s, self._matches = cwd, since_s, matches
        self._skip_list = SkipList(run.runs_dir, also=lambda folder: folder.endswith("/wandb"))
        self._seen: set[str] = set()

    def find(self, places: Iterable[str]) -> Iterator[tuple[str, float]]:
        """Each file and its modification time: in the places, then beside them, then in `cwd`."""
        roots = list(dict.fromkeys(places))
        for root in roots:
            if os.path.isdir(root):
                yield from self._walk(root, is_named=root != self._cwd)
            elif self._matches(os.path.basename(root)) and os.path.isfile(root):
                yield root, os.path.getmtime(root)
        for parent in (os.path.dirname(root) for root in roots if os.path.isdir(root)):
            if not (within(self._cwd, parent) or self._skip_list.skips(parent)):
                yield from self._walk(parent, is_named=False)
        yield from self._walk(self._cwd, is_named=False)

    def _walk(self, root: str, *, is_named: bool) -> Iterator[tuple[str, float]]:
        """Visit the most recently changed folders first, so that the budget cuts old experiments.

        Unless the root `is_named`, its own subfolders must be new or have a usual name.
        """
        walk = Walk([root], budget=_BUDGET_PER_ROOT, seen=self._seen)
        for folder in walk:
            for entry in walk.open(folder, _MAX_ENTRIES_PER_FOLDER) or ():
                with suppress(OSError):  # gone, or unreadable
                    if self._matches(entry.name) and entry.is_file():
                        walk.charge(_STAT_COST)
                        yield entry.path, entry.stat().st_mtime
                    elif folder.depth < _MAX_DEPTH and (path := self._subfolder(entry)):
                        walk.charge(_STAT_COST)
                        changed_s = entry.stat().st_mtime
                        is_wanted = is_named or folder.depth > 0 or changed_s >= self._since_s
                        if USUAL_LOG_FOLDER.search(entry.name):
                            walk.enter(folder, path, priority=-max(changed_s, self._since_s))
                        elif is_wanted and not entry.is_symlink():
                            walk.enter(folder, path, priority=-changed_s)

    def _subfolder(self, entry: os.DirEntry[str]) -> str | None:
        if not entry.is_dir():
            return None
        return self._skip_list.resolve(entry.path, is_link=entry.is_symlink())


class LogOwners:
    """`Ownership` for logs, as of one search. The other runs are read only if they matter."""

    def __init__(self, run: RunFolder, manifest: Manifest, places: RunPlaces) -> None:
        self._run, self._attempt = run, manifest.attempts[-1]
        self._since_ns = epoch_ns(self._attempt.started_at)
        self._ownership = Ownership(
            run, places, self._since_ns, named_by=_named_by, closeness=_closeness
        )
        self._has_read_others = False

    def owner(self, path: str, modified_s: float) -> Owner:
        if not (self._has_read_others or self._ownership.is_in_output(path)):
            self._ownership.refresh(filter(self._may_be_live, all_runs(self._run.runs_dir)))
            self._has_read_others = True
        return self._ownership.owner(path, int(modified_s * 1e9), self._writer(path))

    def _may_be_live(self, run: RunFolder) -> bool:
        is_recent = file_version(str(run.manifest_file))[0] >= self._since_ns
        return is_recent or os.path.exists(run.lock_file)

    def _writer(self, path: str) -> Owner | None:
        """The run whose pid is in an event file's name, or that has the file open."""
        named = _EVENT_FILE_PID.search(path)
        if named and (folder := procfs.environment(int(named[1])).get("GUARD_RUN_DIR")):
            return "run" if folder == str(self._run.path) else "other"
        if self._ownership.others and path in self._open_here:
            return "run"
        return "other" if path in self._ownership.open_elsewhere else None

    @cached_property
    def _open_here(self) -> set[str]:
        return {path for path, _ in open_for_writing(run_pids(self._attempt)[1:])}


def _named_by(run: RunFolder, outline: ManifestOutline) -> Iterator[str]:
    mentioned = mentioned_paths(outline.attempts[-1].command, outline.cwd)
    saves = [run.absolute(c.path) for c in outline.checkpoints if c.owner == "run"]
    saved_in = {*map(os.path.dirname, saves), *filter(os.path.isdir, saves)}
    return filter(os.path.exists, {*mentioned, *outline.search.watch, *saved_in})


def _closeness(path: str, places: RunPlaces) -> int:
    """A log may be inside a place or, scoring less, beside one: metrics.csv and checkpoints/."""
    folder = os.path.dirname(path)
    is_beside = folder != places.cwd and folder in map(os.path.dirname, places.named)
    inside = [len(p) + 1 for p in places.named if within(path, p) and not within(places.cwd, p)]
    return max([len(folder) if is_beside else 0, *inside])
