"""The daemon's log, which goes to stderr: a terminal or the systemd journal."""

import os
from contextlib import suppress

from guard.core.text import guard_message


def log(message: str) -> None:
    with suppress(OSError):  # its terminal may be gone
        os.write(2, f"{guard_message(message)}\n".encode())
