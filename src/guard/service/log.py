"""The daemon's words, for its terminal or the journal."""

import os
from contextlib import suppress

from guard.core.text import spoken


def log(message: str) -> None:
    with suppress(OSError):  # its terminal may be gone
        os.write(2, f"{spoken(message)}\n".encode())
