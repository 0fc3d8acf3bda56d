"""Coding one block: alone, or as its difference from a base, whichever is smaller.

Floats are subtracted as integers. That is exact, whatever NaNs they hold, and neighbouring floats
are neighbouring integers, so a small step of training leaves a small difference.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from guard.formats.base import ITEM_BYTES
from guard.store import planes, spectrum
from guard.store.blocks import Arrangement, Block, Locate, Prediction, block_id, damaged, read_chain
from guard.store.planes import Array, Unpacker, bias

Compression = Literal["none", "fast", "max"]

_GROUPED = (Arrangement.GROUPED_PLANES, Arrangement.GROUPED_NIBBLES)
_NIBBLES = (Arrangement.NIBBLES, Arrangement.GROUPED_NIBBLES)
_SAMPLE_STRIDE = 29  # a prime, so that it falls in step with no tensor's rows
_MIN_SAMPLE = 2048
_MIN_GROUP = 2048  # elements that repay a code table of their own

# glibc hands freed megabytes back to the kernel, which must zero them again for the next block.
# Freeing one larger buffer raises its threshold for that (mallopt(3), M_MMAP_THRESHOLD).
np.empty(8 * 1024 * 1024, np.uint8)


@dataclass(slots=True)
class Base:
    id: bytes
    data: bytes


def encode(data: bytes, dtype: str | None, base: Base | None, compression: Compression) -> Block:
    """`dtype` is None for bytes that are not a tensor's."""
    if compression == "none":
        return Block(Prediction.NONE, Arrangement.PLANES, 1, len(data), planes.raw_section(data))
    values = np.frombuffer(data, f"<u{element_width(dtype)}")
    if base is None:
        return _alone(values, dtype)
    before = np.frombuffer(base.data, values.dtype)
    if compression == "max":
        return min(_alone(values, dtype), *_every_difference(values, before, base.id), key=_cost)
    stride = _SAMPLE_STRIDE if dtype and len(values) >= _MIN_SAMPLE * _SAMPLE_STRIDE else 1
    sample, sample_before = values[::stride].copy(), before[::stride]
    way = (
        Arrangement.NIBBLES if planes.suits_nibbles(sample - sample_before) else Arrangement.PLANES
    )
    if stride > 1:
        share = _cost(difference(sample, sample_before, base.id, way)) / _cost(
            _alone(sample, dtype)
        )
        if abs(share - 1) > 0.02:  # otherwise too close to call from a sample
            return difference(values, before, base.id, way) if share < 1 else _alone(values, dtype)
    return min(_alone(values, dtype), difference(values, before, base.id, way), key=_cost)


def _every_difference(values: Array, before: Array, base_id: bytes) -> list[Block]:
    change = values - before
    ways = [Arrangement.PLANES, Arrangement.GROUPED_PLANES]
    if planes.suits_nibbles(change):
        ways = [Arrangement.NIBBLES, Arrangement.GROUPED_NIBBLES]
    if 4 * np.count_nonzero(change) < len(values):
        ways.append(Arrangement.SPARSE)
    return [difference(values, before, base_id, way) for way in ways]


def element_width(dtype: str | None) -> int:
    """A complex number counts as two floats."""
    return ITEM_BYTES.get(dtype or "", 1) // (2 if dtype and dtype.startswith("complex") else 1)


def difference(values: Array, before: Array, base_id: bytes, way: Arrangement) -> Block:
    change, cuts = values - before, []
    if way in _GROUPED:
        # The same step is many units in the last place of a small weight, and few of a large one.
        exponents = _exponents(before)
        change, cuts = change.take(exponents.argsort(kind="stable")), _cuts(exponents)
    if way == Arrangement.SPARSE:
        payload = planes.pack_sparse(change)
    elif way in _NIBBLES:
        payload = planes.pack_nibbles(change, cuts)
    else:
        change += bias(values.itemsize)
        payload = planes.pack(change, cuts)
    return Block(Prediction.BASE, way, values.itemsize, values.nbytes, payload, base_id)


def load(locate: Locate, id: bytes) -> bytes:
    """A block's bytes, checked against its id."""
    return decode_chain(read_chain(locate, id), id)


def decode_chain(links: list[Block], id: bytes) -> bytes:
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
    unpacker, width = Unpacker(block.payload), block.width
    if width not in (1, 2, 4, 8):
        raise ValueError(width)
    count = block.size_bytes // width
    if block.prediction == Prediction.NONE:
        return unpacker.take(count, width)
    if block.prediction == Prediction.FLOAT:
        return _rotate_left(unpacker.take(count, width), 8 * width - 1)
    if block.prediction == Prediction.SPECTRUM:
        base = spectrum.unpack(unpacker, count).predict()
    if base is None:
        raise ValueError("the base is missing")
    before = base.view(f"<u{width}")
    if block.arrangement == Arrangement.SPARSE:
        values = unpacker.take_sparse(count, width)
    elif block.arrangement in _NIBBLES:
        values = unpacker.take_nibbles(count, width)
    else:
        values = unpacker.take(count, width)
        values -= bias(width)
    if block.arrangement in _GROUPED:
        values[_exponents(before).argsort(kind="stable")] = values.copy()
    values += before
    return values


def _alone(values: Array, dtype: str | None) -> Block:
    prediction = Prediction.NONE
    if dtype is None:
        payload = planes.general_section(values.tobytes())
    elif dtype in ("bfloat16", "float32", "complex64"):
        prediction, payload = Prediction.FLOAT, planes.pack(_rotate_left(values, 1))
    else:
        payload = planes.pack(values)
    return Block(prediction, Arrangement.PLANES, values.itemsize, values.nbytes, payload)


def _cost(block: Block) -> int:
    return len(block.payload) + len(block.base)


def _rotate_left(values: Array, bits: int) -> Array:
    rotated: Array = values << bits
    rotated |= values >> (8 * values.itemsize - bits)
    return rotated


def _exponents(values: Array) -> Array:
    """The eight bits under the sign."""
    exponents: Array = (values << 1 >> (8 * values.itemsize - 8)).astype(np.uint8)
    return exponents


def _cuts(exponents: Array) -> list[int]:
    cuts = [0]
    for end in np.bincount(exponents).cumsum().tolist():
        if end - cuts[-1] >= _MIN_GROUP and len(exponents) - end >= _MIN_GROUP:
            cuts.append(end)
    return cuts[1:]
