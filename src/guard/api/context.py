"""The calling process's context: the run that it belongs to, if any, and its rank."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from guard.core.text import guard_message

if TYPE_CHECKING:  # a training loop's calls must need only the standard library
    from guard.api.recording import Recording

recordings: "list[Recording]" = []  # one for each open RunManifest in this process, newest last
os.register_at_fork(after_in_child=recordings.clear)

_warned: set[str] = set()


def supervised_run() -> Path | None:
    """The run's folder, if guard started this process."""
    folder = os.environ.get("GUARD_RUN_DIR")
    return Path(folder) if folder else None


def runs_dir() -> Path:
    from guard.runs.settings import Settings

    run = supervised_run()
    return run.parent if run else Settings({}, Path.cwd()).runs_dir


def distributed() -> ModuleType | None:
    """torch.distributed, if the script has made a process group with it."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def is_first_rank() -> bool:
    if group := distributed():
        return bool(group.get_rank() == 0)
    # A scheduler's task ids are not used as ranks, because its tasks may be separate runs.
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return True
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


def warn_once(kind: str, message: str) -> None:
    """Print a warning to stderr, once for each `kind`.

    The `warnings` module is not used, because a script may have turned warnings into exceptions.
    """
    if kind not in _warned:
        _warned.add(kind)
        with suppress(OSError, ValueError):
            print(guard_message(f"warning: {message}"), file=sys.stderr)
