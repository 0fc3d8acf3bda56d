"""Telling systemd how the run is doing, as sd_notify(3) describes."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from guard.core.text import printable

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")  # guard's, never the child's
_LONGEST_STATUS = 900  # characters; systemd ignores a message of more than 4096 bytes


def own_variables() -> dict[str, str]:
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    if variables.pop("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        variables.pop("WATCHDOG_USEC", None)
    return variables


class Notifier:
    """Does nothing outside a unit of Type=notify, and never blocks."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        address = variables.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = ["WATCHDOG=1"] * ("WATCHDOG_USEC" in variables)

    def ready(self, status: str) -> None:
        self._send("READY=1", *self._alive(status))

    def alive(self, status: str) -> None:
        self._send(*self._alive(status))

    def stopping(self, status: str) -> None:
        """Also asks for more time, which a save that is still growing may need."""
        self._send("EXTEND_TIMEOUT_USEC=30000000", *self._alive(status))

    def stay_alive(self, status: str) -> None:
        """Go on saying `stopping` for the rest of this process's life."""

        def repeat() -> None:
            while True:
                self.stopping(status)
                time.sleep(1)

        if self._address:
            threading.Thread(target=repeat, daemon=True).start()

    def _alive(self, status: str) -> list[str]:
        return [f"STATUS={printable(status)[:_LONGEST_STATUS]}", *self._watchdog]

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        import socket

        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
