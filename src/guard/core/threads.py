"""Starting threads that take no signals."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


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
