"""Finding the runs folders of all of the user's projects."""

import os
from contextlib import suppress
from pathlib import Path

from guard.core.paths import real_path
from guard.daemon.queue import Queue
from guard.runs.register import is_own, register, registered
from guard.runs.run import RUNS_DIR_NAME
from guard.watch.walk import SkipList, Walk

_MAX_DEPTH = 3  # of a project, below the home folder
_BUDGET_ENTRIES, _MAX_ENTRIES_EACH = 5000, 500


def all_runs_dirs(current: Path) -> list[Path]:
    """Those in the register, which first gains the `found_runs_dirs` and loses any that is gone."""
    known = {*registered(forget_missing=True)}
    new = found_runs_dirs(current) - known
    for folder in filter(is_own, new):
        register(folder)
    return sorted(known | new)


def found_runs_dirs(current: Path) -> set[Path]:
    """Those that the register may lack, since they moved or only an earlier release used them."""
    return {current, *_of_queued_jobs(), *_under_home(current)}


def _of_queued_jobs() -> set[Path]:
    with suppress(OSError):  # someone else's state folder
        return {Path(entry.runs_dir) for entry in Queue().entries()}
    return set()


def _under_home(current: Path) -> set[Path]:
    """A search with a budget, since a home folder may hold datasets."""
    walk, skip_list = Walk([os.path.expanduser("~")], budget=_BUDGET_ENTRIES), SkipList(current)
    found = set()
    for folder in walk:
        if os.path.isdir(candidate := f"{folder.path}/{RUNS_DIR_NAME}"):
            found.add(real_path(candidate))
        if folder.depth < _MAX_DEPTH:
            for entry in walk.open(folder, _MAX_ENTRIES_EACH) or ():
                with suppress(OSError):  # a loop of links
                    if entry.is_dir() and not skip_list.skips(entry.path):
                        walk.enter(folder, entry.path)
    return found
