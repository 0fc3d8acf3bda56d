"""Integers as byte planes, each entropy-coded on its own.

The low bytes of weights are noise and their high bytes nearly constant. Apart, the first can be
copied and the second squeezed; interleaved, a compressor can do neither.
"""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

Array = NDArray[Any]

_RAW = 1 << 31  # in a section's length: its bytes follow as they are
_WORTH_DECODING = 0.99
_NIBBLE_ZERO, _ESCAPE = 7, 15


class _Coders(threading.local):
    def __init__(self) -> None:
        # Matches among weights are chance. Hardly looking for them leaves zstd's Huffman coder,
        # which is both smaller and twice as fast as level 1.
        huffman = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
        )
        self.huffman = zstandard.ZstdCompressor(compression_params=huffman)
        self.general = zstandard.ZstdCompressor(level=3)
        self.decoder = zstandard.ZstdDecompressor()


_coders = _Coders()


def raw_section(data: bytes) -> bytes:
    return (len(data) | _RAW).to_bytes(4, "little") + data


def general_section(data: bytes) -> bytes:
    """For bytes that are not numbers, in which repeats are worth looking for."""
    return b"".join(_section(data, _coders.general))


def pack(values: Array, cuts: Sequence[int] = ()) -> bytes:
    """Unsigned `values`, lowest plane first. Each plane gets a new code table at each cut."""
    parts: list[bytes | memoryview] = []
    for shift in range(0, 8 * values.itemsize, 8):
        plane = (values >> shift if shift else values).astype(np.uint8).data
        for start, end in pairwise((0, *cuts, len(values))):
            if start < end:
                parts += _section(plane[start:end], _coders.huffman)
    return b"".join(parts)


def _section(data: bytes | memoryview, coder: zstandard.ZstdCompressor) -> list[bytes | memoryview]:
    coded = coder.compress(data)
    if len(coded) < _WORTH_DECODING * len(data):
        return [len(coded).to_bytes(4, "little"), coded]
    return [(len(data) | _RAW).to_bytes(4, "little"), data]


def pack_sparse(values: Array) -> bytes:
    """A bit for each element, then those that are not zero."""
    present = values != 0
    return pack(np.packbits(present)) + pack(values[present] + bias(values.itemsize))


def pack_nibbles(values: Array, cuts: Sequence[int] = ()) -> bytes:
    """Values from -7 to 7 two to a byte, then the others, whose nibble is 15.

    A Huffman code spends at least a bit on a symbol, which is too much for one bf16 difference.
    Pairs are a tenth smaller, and there are half as many to code.
    """
    shifted = values + _NIBBLE_ZERO
    others = np.flatnonzero(shifted >= _ESCAPE)
    nibbles = shifted.astype(np.uint8)
    nibbles[others] = _ESCAPE
    pairs = (np.append(nibbles, np.uint8(0)) if len(nibbles) % 2 else nibbles).view("<u2")
    packed = (pairs | pairs >> 4).astype(np.uint8)
    return pack(packed, [cut // 2 for cut in cuts]) + pack(values[others] + bias(values.itemsize))


def suits_nibbles(values: Array) -> bool:
    return bool(np.count_nonzero(values + _NIBBLE_ZERO < _ESCAPE) > 0.75 * len(values))


def bias(width: int) -> int:
    """0x80 in every byte. Adding it keeps a small negative number out of the high planes."""
    return int.from_bytes(b"\x80" * width)


class Unpacker:
    """Takes arrays off the front of a payload. Raises ValueError if they are not there."""

    def __init__(self, payload: bytes | memoryview) -> None:
        self._rest = memoryview(payload)

    def take(self, count: int, width: int) -> Array:
        planes = [self._plane(count) for _ in range(width)]
        while len(planes) > 1:  # pairing up is a third quicker than strided writes
            planes = [_join(*pair) for pair in zip(planes[::2], planes[1::2], strict=True)]
        return planes[0] if width > 1 else planes[0].copy()

    def take_sparse(self, count: int, width: int) -> Array:
        present = np.unpackbits(self._plane(-(-count // 8)), count=count).view(bool)
        values = np.zeros(count, f"<u{width}")
        values[present] = self.take(int(np.count_nonzero(present)), width) - bias(width)
        return values

    def take_nibbles(self, count: int, width: int) -> Array:
        pairs = self._plane(-(-count // 2)).astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        nibbles = pairs.view(np.uint8)[:count]
        others = np.flatnonzero(nibbles == _ESCAPE)
        values = nibbles.astype(f"<u{width}")
        values -= _NIBBLE_ZERO
        values[others] = self.take(len(others), width) - bias(width)
        return values

    def _plane(self, size_bytes: int) -> Array:
        sections = []
        while size_bytes:
            sections.append(self._section(size_bytes))
            size_bytes -= len(sections[-1])
        return np.frombuffer(sections[0] if len(sections) == 1 else b"".join(sections), np.uint8)

    def _section(self, limit_bytes: int) -> bytes | memoryview:
        length = int.from_bytes(self._rest[:4], "little")
        end = 4 + (length & ~_RAW)
        data, self._rest = self._rest[4:end], self._rest[end:]
        try:
            size_bytes = len(data) if length & _RAW else zstandard.frame_content_size(data)
            if 0 < size_bytes <= limit_bytes:
                return data if length & _RAW else _coders.decoder.decompress(data)
        except zstandard.ZstdError as error:
            raise ValueError(error) from None
        raise ValueError("a section has the wrong size")


def _join(low: Array, high: Array) -> Array:
    joined: Array = high.astype(f"<u{2 * high.itemsize}")
    joined <<= 8 * high.itemsize
    joined |= low
    return joined
