"""Where the daemon's state lies."""

import os
import re
from pathlib import Path

from guard.core.errors import GuardError
from guard.runs.liveness import this_supervisor


def state_home() -> Path:
    given = os.environ.get("XDG_STATE_HOME", "")
    return Path(given if os.path.isabs(given) else os.path.expanduser("~/.local/state"))


def state_folder() -> Path:
    """This machine's own, since several may share a home over NFS. It need not exist."""
    here = this_supervisor()
    return state_home() / "guard" / re.sub(r"[^\w-]", "_", here.machine_id or here.host)


def make_private(folder: Path) -> None:
    """Make the folder if need be. Whoever can write in it can run anything as its owner."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid != os.geteuid():
        raise GuardError(f"{folder} belongs to another user; set XDG_STATE_HOME to your own")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
