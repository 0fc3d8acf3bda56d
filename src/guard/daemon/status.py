"""The daemon's live status: the machine as it last saw it.

Where the daemon's state lies.
"""

import os
import re
from pathlib import Path

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.runs.records import SCHEMA_VERSION, Gpu, Supervisor
from guard.runs.run import this_supervisor

_FILE = "status.json"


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


class MachineStatus(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    time: str
    daemon: Supervisor
    ram_total_bytes: int
    ram_available_bytes: int
    cpu_percent: float | None = None  # of all the cores together
    gpus: list[Gpu] = []
    gpu_problem: str | None = None
    users: dict[str, str] = {}  # by UUID, of the cards that are not free: a run's id, or a program
    waiting: dict[str, str] = {}  # by run id: why a job whose turn it is has not started


def read_status(state: Path | None = None) -> MachineStatus | None:
    """None if no daemon is running."""
    try:
        status = jsonio.decode(((state or state_folder()) / _FILE).read_bytes(), MachineStatus)
    except (OSError, ValueError):
        return None
    process, this_boot = status.daemon.process, status.daemon.boot_id == this_supervisor().boot_id
    return status if this_boot and procfs.running(process.pid, process.start_ticks) else None


def write_status(state: Path, status: MachineStatus) -> None:
    write_atomic(state / _FILE, jsonio.encode(status), sync=False, mode=0o600)
