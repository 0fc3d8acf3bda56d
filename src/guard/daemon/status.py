"""The daemon's status.json: its latest readings of the machine, and why jobs are waiting."""

from pathlib import Path

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.atomic import write_atomic
from guard.runs.records import SCHEMA_VERSION, Gpu, Supervisor
from guard.runs.run import this_supervisor
from guard.runs.state import state_folder

_FILE = "status.json"


class MachineStatus(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    time: str
    daemon: Supervisor
    ram_total_bytes: int
    ram_available_bytes: int
    cpu_percent: float | None = None  # of all the cores together
    gpus: list[Gpu] = []
    gpu_problem: str | None = None
    users: dict[str, str] = {}  # by card UUID: the id of the run that uses it, or another program
    # By card UUID, then by run id: the bytes that each job with --share-gpu reserves there.
    # `users` names the first of them.
    reservations: dict[str, dict[str, int]] = {}
    waiting: dict[str, str] = {}  # by run id: why a job whose turn it is has not started


def read_status(state: Path | None = None) -> MachineStatus | None:
    """The daemon's latest status, or None if no daemon is running."""
    try:
        status = jsonio.decode(((state or state_folder()) / _FILE).read_bytes(), MachineStatus)
    except (OSError, ValueError):
        return None
    process, this_boot = status.daemon.process, status.daemon.boot_id == this_supervisor().boot_id
    return status if this_boot and procfs.running(process.pid, process.start_ticks) else None


def write_status(state: Path, status: MachineStatus) -> None:
    write_atomic(state / _FILE, jsonio.encode(status), sync=False, mode=0o600)
