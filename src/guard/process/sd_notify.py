"""Telling systemd how the run is doing, as sd_notify(3) describes."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from guard.core.text import printable

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")  # guard's, never the child's
_MAX_STATUS_LENGTH = 900  # characters; systemd ignores a message of more than 4096 bytes


def own_variables() -> dict[str, str]:
    """The `VARIABLES` that systemd set for this process. Another pid's watchdog is left out."""
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    if variables.pop("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        variables.pop("WATCHDOG_USEC", None)
    return variables


class Notifier:
    """Sends status to systemd without blocking. Does nothing outside a unit of Type=notify."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        address = variables.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.is_listening = bool(address)
        self._watchdog = ["WATCHDOG=1"] if "WATCHDOG_USEC" in variables else []

    def ready(self, status: str) -> None:
        self._send("READY=1", *self._alive(status))

    def alive(self, status: str) -> None:
        self._send(*self._alive(status))

    def stopping(self, status: str) -> None:
        """Send `status`, and ask for 30 s more to stop, which a growing save may need."""
        self._send("EXTEND_TIMEOUT_USEC=30000000", *self._alive(status))

    def stay_alive(self, status: str) -> None:
        """Call `stopping` every second until this process exits."""

        def repeat() -> None:
            while True:
                self.stopping(status)
                time.sleep(1)

        if self.is_listening:
            threading.Thread(target=repeat, daemon=True).start()

    def _alive(self, status: str) -> list[str]:
        return [f"STATUS={printable(status)[:_MAX_STATUS_LENGTH]}", *self._watchdog]

    def _send(self, *lines: str) -> None:
        if not self.is_listening:
            return
        import socket

        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
