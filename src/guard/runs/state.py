"""Where guard keeps what belongs to the user and to no project: the queue and the register."""

import os
import re
from pathlib import Path

from guard.runs.run import this_supervisor


def state_home() -> Path:
    given = os.environ.get("XDG_STATE_HOME", "")
    return Path(given if os.path.isabs(given) else os.path.expanduser("~/.local/state"))


def state_folder() -> Path:
    """This machine's folder, which may not exist yet. Machines can share a home, on NFS."""
    here = this_supervisor()
    return state_home() / "guard" / re.sub(r"[^\w-]", "_", here.machine_id or here.host)
