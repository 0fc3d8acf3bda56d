"""Refusing to resume from step 0 when the run saved under a name that guard did not watch for."""

import os
import re
import shlex
from contextlib import suppress

from guard.checkpoints import names
from guard.command.places import named_places
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.runs.run import RunFolder
from guard.watch.walk import SkipList, Walk
from guard.watch.window import AttemptWindow

_MAX_ENTRIES = 20_000  # so that a dataset cannot hold up a resume
_CHECKPOINT_LIKE_NAME = re.compile(
    r"(.*(ckpt|checkpoint|snapshot)[^.]*(\.(json|npy|tar|zip|gz|dat|state))?"
    r"|.*(ckpt|checkpoint|snapshot|model|state|weights|params|last|best|step|epoch|iter).*"
    r"\.(pkl|pickle|joblib|msgpack|eqx|pdparams|hdf5))",
    re.IGNORECASE,
)


def refuse_if_unwatched_save(run: RunFolder) -> None:
    """Raises GuardError if a file named like a checkpoint was written while the run was live."""
    manifest = run.read_manifest()
    search, cwd = manifest.search, os.path.realpath(manifest.cwd)
    windows = [AttemptWindow(attempt.started_at, attempt.ended_at) for attempt in manifest.attempts]
    tops = [str(run.output_dir), *search.watch]
    if not search.watch_only:
        tops += [*named_places(manifest.attempts[-1].command, cwd, names.is_checkpoint_folder), cwd]
    for entry in Walk(tops, budget=_MAX_ENTRIES).files(SkipList(run.runs_dir)):
        if entry.name.startswith(".") or not _CHECKPOINT_LIKE_NAME.fullmatch(entry.name):
            continue
        if names.matches(entry.path, search.ignore):
            continue
        if names.is_part_of_a_save(entry.path, search.pattern):
            continue  # it was watched, and is torn or another run's
        with suppress(OSError):
            time_ns = entry.stat().st_mtime_ns
            if entry.is_file() and any(window.contains(time_ns, time_ns) for window in windows):
                pattern = shlex.quote(re.sub(r"\d+", "*", entry.name))
                raise GuardError(
                    f"{shown(entry.path)} looks like a checkpoint of {run.id}, but guard was not "
                    "watching for that name, and the script would start again from step 0.\n"
                    f"Give it that file yourself, in a new run: guard exec --pattern {pattern} …\n"
                    "If the script finds its own, or that is no checkpoint, add --self-resuming."
                )
