"""Starting threads that take no signals."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def signals_blocked() -> Iterator[None]:
    """For starting a thread that may live on into a session, which waits for signals itself.

    A thread inherits the mask. A SIGTERM that went to one without it would kill guard outright.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
