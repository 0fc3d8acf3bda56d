"""When a file was created, which `os.stat` does not give on Linux."""

import ctypes
import os
import struct
from pathlib import Path

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_MASK_AND_BTIME = struct.Struct("=I76xqI")  # of `struct statx`


def birth_ns(file: Path | int) -> int | None:
    """Of a path or a descriptor, since the epoch. None if libc or the filesystem does not know."""
    descriptor, path = (file, b"") if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file))
    flags = _AT_EMPTY_PATH | _AT_SYMLINK_NOFOLLOW
    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(descriptor, path, flags, _STATX_BTIME, result):
        return None
    mask, seconds, nanoseconds = _MASK_AND_BTIME.unpack_from(result)
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME and seconds else None
