"""Whether a run that its manifest calls live still is."""

import fcntl
import os
from typing import Literal

from guard.core import procfs
from guard.runs.folder import RunFolder
from guard.runs.records import Process, Supervisor

Liveness = Literal["alive", "dead", "elsewhere"]


def this_supervisor(control: str | None = None) -> Supervisor:
    own = procfs.stat(os.getpid())
    return Supervisor(
        host=os.uname().nodename,
        machine_id=procfs.read("/etc/machine-id").decode().strip() or None,
        boot_id=procfs.read("/proc/sys/kernel/random/boot_id").decode().strip(),
        process=Process(pid=os.getpid(), start_ticks=own.start_ticks if own else 0),
        control=control,
    )


def liveness(run: RunFolder, supervisor: Supervisor) -> Liveness:
    """Only the run's own host can tell; to the others it is `elsewhere`.

    The lock outlives guard while the keeper stops the tree, and can be seen from a container, in
    which the pid means nothing.
    """
    here = this_supervisor()
    if (supervisor.host, supervisor.machine_id) != (here.host, here.machine_id):
        return "elsewhere"
    process = supervisor.process
    if supervisor.boot_id == here.boot_id and procfs.running(process.pid, process.start_ticks):
        return "alive"
    return "alive" if _locked(run) else "dead"


def take_lock(run: RunFolder) -> int | None:
    """Become the one writer of the run's records until the returned descriptor is closed."""
    descriptor = os.open(run.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # a filesystem without locks, as Lustre can be: the pid alone tells
    if os.fstat(descriptor).st_nlink == 0:  # its last holder finished, and removed it, just now
        os.close(descriptor)
        return take_lock(run)
    return descriptor


def _locked(run: RunFolder) -> bool:
    try:
        with run.lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
