"""Letting `guard stack` see where this process is, even while it hangs in native code."""

import faulthandler
import os

from . import protocol


def register() -> None:
    """Only the interrupted thread is dumped: reading the others can crash a busy process."""
    try:
        file = os.open(protocol.path(protocol.STACKS), os.O_WRONLY | os.O_APPEND)
    except OSError:
        return  # the attempt is over, or this process is another user's
    faulthandler.register(protocol.STACK_SIGNAL, file, all_threads=False)
