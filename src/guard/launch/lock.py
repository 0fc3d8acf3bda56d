"""One guard at a time may work among an ended run's checkpoints.

The run's own lock covers only an attempt. A claim also covers what comes before and after one:
restoring files, a restart's back-off, and a branch that writes in the run's folders.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.errors import GuardError
from guard.runs.records import LIVE_STATES, Supervisor
from guard.runs.run import RunFolder, this_supervisor
from guard.supervisor.recovery import read_or_recover

Purpose = Literal["resume", "protect"]

_FILE = ".claim"
_DOING = {
    "resume": "is about to be resumed",
    "protect": "has another run writing among its checkpoints",
}


class RunLock(Struct):
    purpose: Purpose
    by: Supervisor


@contextmanager
def locked_run(run: RunFolder, purpose: Purpose) -> Iterator[None]:
    """Raises GuardError if the run is live, or someone else has the claim."""
    descriptor = _take(run)
    try:
        if read_or_recover(run).state in LIVE_STATES:
            raise GuardError(f"{run.id} is live already")
        os.ftruncate(descriptor, 0)
        with suppress(OSError):  # on a full disk, the lock alone does
            os.write(descriptor, jsonio.encode(RunLock(purpose, this_supervisor())))
        yield
    finally:
        (run.path / _FILE).unlink(missing_ok=True)
        os.close(descriptor)


def lock_holder(run: RunFolder) -> RunLock | None:
    """The claim of a living guard on this machine."""
    try:
        claim = jsonio.decode((run.path / _FILE).read_bytes(), RunLock)
    except (OSError, ValueError):
        return None
    process, here = claim.by.process, claim.by.boot_id == this_supervisor().boot_id
    return claim if here and procfs.running(process.pid, process.start_ticks) else None


def has_lock_file(run: RunFolder) -> bool:
    """By a guard on any machine, which may have died since."""
    return os.path.exists(run.path / _FILE)


def is_locked(run: RunFolder) -> bool:
    """By a guard that lives, on any machine. Asking can turn away one that claims it just then."""
    try:
        with open(run.path / _FILE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # on a filesystem with no locks, a dead guard cannot be told apart
        return not isinstance(error, FileNotFoundError)
    return False


def busy_with(run: RunFolder, claim: RunLock) -> str:
    return f"{run.id} {_DOING[claim.purpose]} (guard's pid is {claim.by.process.pid})"


def _take(run: RunFolder) -> int:
    while True:
        descriptor = os.open(run.path / _FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = False
        except OSError as error:  # a filesystem may have no locks, and then the pid alone tells
            is_taken = isinstance(error, BlockingIOError) or lock_holder(run) is not None
        if not is_taken and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
        if is_taken:
            claim = lock_holder(run)
            raise GuardError(busy_with(run, claim) if claim else f"another guard has {run.id}")
