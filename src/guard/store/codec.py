"""Encoding and decoding one block: alone, or as a difference from a base, whichever is smaller.

Floats are subtracted as integers. That is exact, whatever NaNs they hold, and neighbouring floats
are neighbouring integers, so a small step of training leaves a small difference.

The integers are then split into byte planes, each entropy-coded on its own. The low bytes of
weights are noise and their high bytes nearly constant. Apart, the first can be copied and the
second compressed; interleaved, neither compresses. A payload is a sequence of sections, each a
4-byte length and then raw or zstd-compressed bytes.
"""

import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import zstandard

from guard.formats.base import ITEM_BYTES
from guard.store import spectrum
from guard.store.blocks import Arrangement, Block, Locate, Prediction, block_id, damaged, read_chain
from guard.store.spectrum import Array, Spectrum

Compression = Literal["none", "fast", "max"]

_GROUPED = (Arrangement.GROUPED_PLANES, Arrangement.GROUPED_NIBBLES)
_NIBBLES = (Arrangement.NIBBLES, Arrangement.GROUPED_NIBBLES)
_SAMPLE_STRIDE = 29  # a prime, so that the sample does not line up with a tensor's rows
_MIN_SAMPLE = 2048
_MIN_GROUP = 2048  # fewer elements than this do not repay a Huffman table of their own
_RAW = 1 << 31  # a flag in a section's length: its bytes are not compressed
_MAX_RATIO = 0.99  # a section that compresses worse than this is stored raw
_NIBBLE_ZERO, _ESCAPE = 7, 15
_SPECTRUM_HEADER = struct.Struct("<Bddd")  # the dtype's index in FLOATS, unit, lowest, highest

# glibc hands freed megabytes back to the kernel, which must zero them again for the next block.
# Freeing one larger buffer raises its threshold for that (mallopt(3), M_MMAP_THRESHOLD).
np.empty(8 * 1024 * 1024, np.uint8)


@dataclass(slots=True)
class BaseBlock:
    """A decoded block that another may be encoded against."""

    id: bytes
    data: bytes


def encode(
    data: bytes, dtype: str | None, base: BaseBlock | None, compression: Compression
) -> Block:
    """Encode a block losslessly. `dtype` is None for bytes that are not a tensor's."""
    if compression == "none":
        return Block(Prediction.NONE, Arrangement.PLANES, 1, len(data), _raw_section(data))
    values = np.frombuffer(data, f"<u{element_width(dtype)}")
    if base is None:
        return _encode_alone(values, dtype)
    before = np.frombuffer(base.data, values.dtype)
    if compression == "max":
        return min(
            _encode_alone(values, dtype),
            *_candidate_differences(values, before, base.id),
            key=_cost,
        )
    stride = _SAMPLE_STRIDE if dtype and len(values) >= _MIN_SAMPLE * _SAMPLE_STRIDE else 1
    sample, sample_before = values[::stride].copy(), before[::stride]
    arrangement = (
        Arrangement.NIBBLES if _suits_nibbles(sample - sample_before) else Arrangement.PLANES
    )
    if stride > 1 and arrangement == Arrangement.NIBBLES and dtype in spectrum.FLOATS:
        return encode_difference(values, before, base.id, arrangement)  # no float is smaller alone
    if stride > 1:
        ratio = _cost(encode_difference(sample, sample_before, base.id, arrangement)) / _cost(
            _encode_alone(sample, dtype)
        )
        if abs(ratio - 1) > 0.02:  # otherwise too close to call from a sample
            return (
                encode_difference(values, before, base.id, arrangement)
                if ratio < 1
                else _encode_alone(values, dtype)
            )
    return min(
        _encode_alone(values, dtype),
        encode_difference(values, before, base.id, arrangement),
        key=_cost,
    )


def _candidate_differences(values: Array, before: Array, base_id: bytes) -> list[Block]:
    change = values - before
    arrangements = [Arrangement.PLANES, Arrangement.GROUPED_PLANES]
    if _suits_nibbles(change):
        arrangements = [Arrangement.NIBBLES, Arrangement.GROUPED_NIBBLES]
    if 4 * np.count_nonzero(change) < len(values):
        arrangements.append(Arrangement.SPARSE)
    return [encode_difference(values, before, base_id, arrangement) for arrangement in arrangements]


def element_width(dtype: str | None) -> int:
    """Bytes per element. A complex number counts as two floats."""
    return ITEM_BYTES.get(dtype or "", 1) // (2 if dtype and dtype.startswith("complex") else 1)


def encode_difference(
    values: Array, before: Array, base_id: bytes, arrangement: Arrangement
) -> Block:
    change, cuts = values - before, []
    if arrangement in _GROUPED:
        # The same step is many units in the last place of a small weight, and few of a large one.
        exponents = _exponents(before)
        change, cuts = change.take(exponents.argsort(kind="stable")), _group_boundaries(exponents)
    if arrangement == Arrangement.SPARSE:
        payload = _pack_sparse(change)
    elif arrangement in _NIBBLES:
        payload = _pack_nibbles(change, cuts)
    else:
        change += _bias(values.itemsize)
        payload = _pack_planes(change, cuts)
    return Block(Prediction.BASE, arrangement, values.itemsize, values.nbytes, payload, base_id)


def encode_spectrum(kept: Spectrum, corrections: Array) -> Block:
    """A lossy block: a spectrum, and the mostly zero `corrections` to add to its prediction."""
    header = _SPECTRUM_HEADER.pack(
        spectrum.FLOATS.index(kept.dtype), kept.unit, kept.lowest, kept.highest
    )
    payload = (
        _raw_section(header)
        + _pack_sparse(kept.coefficients.view("<u2"))
        + _pack_sparse(corrections)
    )
    return Block(
        Prediction.SPECTRUM, Arrangement.SPARSE, corrections.itemsize, corrections.nbytes, payload
    )


def load(locate: Locate, id: bytes) -> bytes:
    """Read and decode a block, and check the result against its id."""
    return decode_chain(read_chain(locate, id), id)


def decode_chain(links: list[Block], id: bytes) -> bytes:
    """Decode a chain as `read_chain` gives it, and check the result against `id`."""
    values = None
    try:
        for link in reversed(links):
            values = decode(link, values)
    except (ValueError, TypeError):
        raise damaged(id) from None
    if values is None or block_id(data := values.tobytes()) != id:
        raise damaged(id)
    return data


def decode(block: Block, base: Array | None) -> Array:
    """Decode one block, given its decoded base. Raises ValueError if it is malformed."""
    unpacker, width = _Unpacker(block.payload), block.width
    if width not in (1, 2, 4, 8):
        raise ValueError(width)
    count = block.size_bytes // width
    if block.prediction == Prediction.NONE:
        return unpacker.take(count, width)
    if block.prediction == Prediction.FLOAT:
        return _rotate_left(unpacker.take(count, width), 8 * width - 1)
    if block.prediction == Prediction.SPECTRUM:
        base = unpacker.take_spectrum(count).predict()
    if base is None:
        raise ValueError("the base is missing")
    before = base.view(f"<u{width}")
    if block.arrangement == Arrangement.SPARSE:
        values = unpacker.take_sparse(count, width)
    elif block.arrangement in _NIBBLES:
        values = unpacker.take_nibbles(count, width)
    else:
        values = unpacker.take(count, width)
        values -= _bias(width)
    if block.arrangement in _GROUPED:
        values[_exponents(before).argsort(kind="stable")] = values.copy()
    values += before
    return values


def _encode_alone(values: Array, dtype: str | None) -> Block:
    prediction = Prediction.NONE
    if dtype is None:
        payload = _general_section(values.tobytes())
    elif dtype in ("bfloat16", "float32", "complex64"):
        prediction, payload = Prediction.FLOAT, _pack_planes(_rotate_left(values, 1))
    else:
        payload = _pack_planes(values)
    return Block(prediction, Arrangement.PLANES, values.itemsize, values.nbytes, payload)


def _cost(block: Block) -> int:
    return len(block.payload) + len(block.base)


def _rotate_left(values: Array, bits: int) -> Array:
    rotated: Array = values * (1 << bits)  # numpy multiplies small integers faster than it shifts
    rotated |= values >> (8 * values.itemsize - bits)
    return rotated


def _exponents(values: Array) -> Array:
    """The eight bits under the sign."""
    exponents: Array = (values << 1 >> (8 * values.itemsize - 8)).astype(np.uint8)
    return exponents


def _group_boundaries(exponents: Array) -> list[int]:
    """Where to split the elements, once sorted by exponent, into groups of useful size."""
    cuts = [0]
    for end in np.bincount(exponents).cumsum().tolist():
        if end - cuts[-1] >= _MIN_GROUP and len(exponents) - end >= _MIN_GROUP:
            cuts.append(end)
    return cuts[1:]


class _Coders(threading.local):
    """zstd contexts, one set per thread."""

    def __init__(self) -> None:
        # Weights repeat only by chance. These parameters all but turn off zstd's match search and
        # leave its Huffman coder, which gives smaller output than level 1 at twice the speed.
        huffman = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
        )
        self.huffman = zstandard.ZstdCompressor(compression_params=huffman)
        self.general = zstandard.ZstdCompressor(level=3)
        self.decoder = zstandard.ZstdDecompressor()


_coders = _Coders()


def _raw_section(data: bytes) -> bytes:
    return (len(data) | _RAW).to_bytes(4, "little") + data


def _general_section(data: bytes) -> bytes:
    """Compress bytes that are not numbers, in which repeats are worth looking for."""
    return b"".join(_section(data, _coders.general))


def _pack_planes(values: Array, cuts: Sequence[int] = ()) -> bytes:
    """Encode unsigned `values`, lowest byte plane first, with a new section at each cut."""
    parts: list[bytes | memoryview] = []
    for shift in range(0, 8 * values.itemsize, 8):
        plane = (values >> shift if shift else values).astype(np.uint8, copy=False).data
        for start, end in pairwise((0, *cuts, len(values))):
            if start < end:
                parts += _section(plane[start:end], _coders.huffman)
    return b"".join(parts)


def _section(data: bytes | memoryview, coder: zstandard.ZstdCompressor) -> list[bytes | memoryview]:
    coded = coder.compress(data)
    if len(coded) < _MAX_RATIO * len(data):
        return [len(coded).to_bytes(4, "little"), coded]
    return [(len(data) | _RAW).to_bytes(4, "little"), data]


def _pack_sparse(values: Array) -> bytes:
    """Encode a bitmap of the non-zero elements, then those elements."""
    present = values != 0
    return _pack_planes(np.packbits(present)) + _pack_planes(
        values[present] + _bias(values.itemsize)
    )


def _pack_nibbles(values: Array, cuts: Sequence[int] = ()) -> bytes:
    """Values from -7 to 7 two to a byte, then the others, whose nibble is 15. It changes `values`.

    A Huffman code spends at least a bit on a symbol, which is too much for one bf16 difference.
    Pairs are a tenth smaller, and there are half as many to code.
    """
    values += _NIBBLE_ZERO
    others = _places_of(values >= _ESCAPE)
    nibbles = values.astype(np.uint8)
    nibbles[others] = _ESCAPE
    pairs = (np.append(nibbles, np.uint8(0)) if len(nibbles) % 2 else nibbles).view("<u2")
    pairs |= pairs >> 4
    packed = _pack_planes(pairs.astype(np.uint8), [cut // 2 for cut in cuts])
    return packed + _pack_planes(values.take(others) + (_bias(values.itemsize) - _NIBBLE_ZERO))


def _places_of(flags: Array) -> Array:
    """As `np.flatnonzero`. Where few are set, looking at eight at a time is twice as quick."""
    if len(flags) % 8 or 16 * np.count_nonzero(flags) > len(flags):
        return np.flatnonzero(flags)
    words = flags.view("<u8")
    hits = np.flatnonzero(words != 0)
    within = np.flatnonzero(words.take(hits).view(bool))
    places: Array = hits.take(within >> 3) << 3 | within & 7
    return places


def _suits_nibbles(values: Array) -> bool:
    return bool(np.count_nonzero(values + _NIBBLE_ZERO < _ESCAPE) > 0.75 * len(values))


def _bias(width: int) -> int:
    """0x80 in every byte. Adding it keeps a small negative number out of the high planes."""
    return int.from_bytes(b"\x80" * width)


class _Unpacker:
    """Decodes arrays from the front of a payload. Raises ValueError if it is malformed."""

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
        values[present] = self.take(int(np.count_nonzero(present)), width) - _bias(width)
        return values

    def take_nibbles(self, count: int, width: int) -> Array:
        pairs = self._plane(-(-count // 2)).astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        nibbles = pairs.view(np.uint8)[:count]
        others = _places_of(nibbles == _ESCAPE)
        nibbles -= _NIBBLE_ZERO
        values = nibbles.view(np.int8).astype(f"<i{width}").view(f"<u{width}")
        values[others] = self.take(len(others), width) - _bias(width)
        return values

    def take_spectrum(self, count: int) -> Spectrum:
        header = self.take(_SPECTRUM_HEADER.size, 1).tobytes()
        code, unit, lowest, highest = _SPECTRUM_HEADER.unpack(header)
        if code >= len(spectrum.FLOATS):
            raise ValueError(code)
        coefficients = self.take_sparse(count + -count % spectrum.POINTS, 2).view("<i2")
        return Spectrum(spectrum.FLOATS[code], count, unit, lowest, highest, coefficients)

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
