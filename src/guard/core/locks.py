"""Machine-wide locks, which hold across users.

Each is the name of an abstract Unix socket: it needs no shared folder, and dies with its holder.
"""

import errno
import socket


def take(name: str) -> socket.socket | None:
    """Take the lock, which is held until the socket is closed. None if another holds it."""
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
