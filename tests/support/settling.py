"""Waiting until guard's processes have dealt with everything that has happened."""

import time
from contextlib import suppress

import psutil

from guard.core import procfs

from support.waiting import wait_for

_LOOKS = 6  # in a row, 20 ms apart


def wait_until_quiet(*guards):
    """Wait until no thread of these guards, or of anything below them, has work to do."""
    quiet = 0

    def has_stayed_quiet():
        nonlocal quiet
        quiet = 0 if any(map(_is_busy, procfs.descendants(*guards))) else quiet + 1
        return quiet >= _LOOKS

    wait_for(has_stayed_quiet)


def kill_all_at_once(guard):
    """End a guard with all that it started, so that none of them sees another die."""
    processes = [psutil.Process(guard), *psutil.Process(guard).children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
    wait_for(lambda: not any(procfs.running(process.pid) for process in processes))
    time.sleep(0.15)  # guard takes what is written within 0.1 s of its last sign of life


def _is_busy(pid):
    states = (procfs.stat(int(thread)) for thread in procfs.threads(pid))
    return any(found and found.state in "RD" for found in states)
