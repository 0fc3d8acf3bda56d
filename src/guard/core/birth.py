"""When a file was created, which `os.stat` does not give on Linux."""

import ctypes
import struct

_AT_EMPTY_PATH = 0x1000
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_MASK_AND_BTIME = struct.Struct("=I76xqI")  # of `struct statx`


def birth_s(descriptor: int) -> float | None:
    """Seconds since the epoch; None if the C library or the filesystem does not know."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, result):
        return None
    mask, seconds, nanoseconds = _MASK_AND_BTIME.unpack_from(result)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME and seconds else None
