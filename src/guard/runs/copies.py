"""A mark on each file that guard itself writes out, so that no live run takes it for its own save.

The mark is an extended attribute with the file's modification time, so the next write voids it.
A filesystem without extended attributes takes no mark.
"""

import os
from contextlib import suppress
from pathlib import Path

_ATTRIBUTE = "user.guard.copied_at"


def mark_as_copy(file: Path | int) -> None:
    """Mark a path or an open descriptor, once it has its final contents and date."""
    with suppress(OSError):
        os.setxattr(file, _ATTRIBUTE, b"%d" % os.stat(file).st_mtime_ns)


def is_copy(path: str, modified_ns: int) -> bool:
    try:
        return os.getxattr(path, _ATTRIBUTE) == b"%d" % modified_ns
    except OSError:
        return False
