"""The lock that lets one guard at a time work among an ended run's checkpoints.

An attempt has a lock of its own (`guard.runs.run.take_lock`). This one covers what comes before
and after: restoring files, a restart's back-off, and a branch that writes in the run's folders.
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
from guard.supervisor.recovery import read_with_all_saves

Purpose = Literal["resume", "protect"]

_FILE = ".claim"
_DOING = {
    "resume": "is about to be resumed",
    "protect": "has another run writing among its checkpoints",
}


class RunLock(Struct):
    """What the lock file holds: who has the lock, and what for."""

    purpose: Purpose
    by: Supervisor


@contextmanager
def locked_run(run: RunFolder, purpose: Purpose) -> Iterator[None]:
    """Hold the lock for the block. Raises GuardError if the run is live, or already locked."""
    descriptor = _take(run)
    try:
        if read_with_all_saves(run).state in LIVE_STATES:
            raise GuardError(f"{run.id} is live already")
        os.ftruncate(descriptor, 0)
        with suppress(OSError):  # on a full disk, the flock alone must do
            os.write(descriptor, jsonio.encode(RunLock(purpose, this_supervisor())))
        yield
    finally:
        (run.path / _FILE).unlink(missing_ok=True)
        os.close(descriptor)


def lock_holder(run: RunFolder) -> RunLock | None:
    """Who has the lock, if that is a living guard on this machine."""
    try:
        holder = jsonio.decode((run.path / _FILE).read_bytes(), RunLock)
    except (OSError, ValueError):
        return None
    process, here = holder.by.process, holder.by.boot_id == this_supervisor().boot_id
    return holder if here and procfs.running(process.pid, process.start_ticks) else None


def has_lock_file(run: RunFolder) -> bool:
    """Whether a guard on any machine has taken the lock. It may have died since."""
    return os.path.exists(run.path / _FILE)


def is_locked(run: RunFolder) -> bool:
    """Whether a living guard on any machine has the lock. The check can briefly block a taker."""
    try:
        with open(run.path / _FILE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # on a filesystem with no locks, a dead guard cannot be told apart
        return not isinstance(error, FileNotFoundError)
    return False


def busy_with(run: RunFolder, holder: RunLock) -> str:
    """A sentence that says why the run is locked."""
    return f"{run.id} {_DOING[holder.purpose]} (guard's pid is {holder.by.process.pid})"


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
            holder = lock_holder(run)
            raise GuardError(busy_with(run, holder) if holder else f"another guard has {run.id}")
