"""Saves in a form that guard does not watch for, over which a run must not start again."""

import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from guard.checkpoints import names
from guard.command import places
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.runs.run import RunFolder
from guard.watch.window import Window

_MAX_ENTRIES = 20_000  # the nearest first, so that a dataset cannot hold up a resume
_LIKE_A_SAVE = re.compile(
    r"(.*(ckpt|checkpoint|snapshot)[^.]*(\.(json|npy|tar|zip|gz|dat|state))?"
    r"|.*(ckpt|checkpoint|snapshot|model|state|weights|params|last|best|step|epoch|iter).*"
    r"\.(pkl|pickle|joblib|msgpack|eqx|pdparams|hdf5))",
    re.IGNORECASE,
)


def refuse_if_unwatched_save(run: RunFolder) -> None:
    """Raises GuardError if a file named like a checkpoint was written while the run was live."""
    manifest = run.read_manifest()
    search, cwd = manifest.search, os.path.realpath(manifest.cwd)
    windows = [Window(attempt.started_at, attempt.ended_at) for attempt in manifest.attempts]
    guessed = [
        *places.named_places(manifest.attempts[-1].command, cwd, names.is_checkpoint_folder),
        cwd,
    ]
    tops = [str(run.output_dir), *search.watch, *guessed * (not search.watch_only)]
    for entry in islice(_entries(tops, os.path.realpath(run.runs_dir)), _MAX_ENTRIES):
        if not _LIKE_A_SAVE.fullmatch(entry.name) or names.matches(entry.path, search.ignore):
            continue
        if names.is_part_of_a_save(entry.path, search.pattern):
            continue  # it was watched, and is torn or another run's
        with suppress(OSError):
            time_ns = entry.stat().st_mtime_ns
            if entry.is_file() and any(window.holds(time_ns, time_ns) for window in windows):
                pattern = shlex.quote(re.sub(r"\d+", "*", entry.name))
                raise GuardError(
                    f"{shown(entry.path)} looks like a checkpoint of {run.id}, but guard was not "
                    "watching for that name, and the script would start again from step 0.\n"
                    f"Give it that file yourself, in a new run: guard exec --pattern {pattern} …\n"
                    "If the script finds its own, or that is no checkpoint, add --self-resuming."
                )


def _entries(tops: list[str], runs_dir: str) -> Iterator[os.DirEntry[str]]:
    folders = deque(tops)
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.path == runs_dir:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                yield entry
