"""Locks that hold across the machine's users.

Each is the name of an abstract Unix socket, so it needs no shared folder and goes with its holder.
"""

import errno
import socket


def take(name: str) -> socket.socket | None:
    """The lock, until it is closed; or None if someone has it."""
    lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lock.bind(_address(name))
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock


def is_taken(name: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_address(name)) == 0


def _address(name: str) -> str:
    return f"\0guard-{name}"
