"""Starting threads that take no signals, and lowering a thread's priority."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_NICE = 10


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block all signals, so that a thread started inside the block inherits that mask.

    The supervisor receives signals with sigwait. A SIGTERM delivered to a thread that had not
    blocked it would kill guard outright.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def lower_priority(pid: int = 0) -> None:
    """Make a new process, or else the calling thread, give way to the trainer.

    Threads that it starts later inherit this.
    """
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, max(_NICE, os.nice(0)))
