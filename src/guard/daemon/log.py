"""The daemon's words, for its terminal or the journal."""

import os
from contextlib import suppress

from guard.core.text import guard_message


def log(message: str) -> None:
    with suppress(OSError):  # its terminal may be gone
        os.write(2, f"{guard_message(message)}\n".encode())
