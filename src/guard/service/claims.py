"""Telling other users' daemons which cards are this queue's.

When a card comes free they all see it at once, and a new job takes seconds to show on it.
"""

from collections.abc import Collection
from socket import socket

from guard.core import machine_lock


class Claims:
    def __init__(self) -> None:
        self._locks: dict[str, socket] = {}  # by UUID

    def take(self, uuids: Collection[str]) -> bool:
        """Tells whether they are all ours now."""
        for uuid in uuids:
            if uuid not in self._locks and (lock := machine_lock.take(_name(uuid))):
                self._locks[uuid] = lock
        return all(uuid in self._locks for uuid in uuids)

    def keep_only(self, uuids: Collection[str]) -> None:
        for uuid in self._locks.keys() - uuids:
            self._locks.pop(uuid).close()
        self.take(uuids)

    def rival(self, uuid: str) -> str | None:
        is_theirs = uuid not in self._locks and machine_lock.is_taken(_name(uuid))
        return "another user's queue" if is_theirs else None


def _name(uuid: str) -> str:
    return f"card-{uuid}"
