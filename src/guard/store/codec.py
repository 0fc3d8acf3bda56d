"""Coding one block: alone, or as its difference from a base, whichever is smaller.

Floats are subtracted as integers. That is exact, whatever NaNs they hold, and neighbouring floats
are neighbouring integers, so a small step of training leaves a small difference.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from guard.formats.layout import ITEM_BYTES
from guard.store import planes, spectrum
from guard.store.blocks import (
    Arrangement,
    Block,
    Locate,
    Prediction,
    block_id,
    chain,
    damaged,
    read_block,
)
from guard.store.planes import Array, Unpacker, bias

Compression = Literal["none", "fast", "max"]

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
        arrangements = [Arrangement.PLANES, Arrangement.GROUPED]
        if 2 * np.count_nonzero(values != before) < len(values):
            arrangements.append(Arrangement.SPARSE)
        tries = [difference(values, before, base.id, way) for way in arrangements]
        return min(_alone(values, dtype), *tries, key=_cost)
    if dtype and len(values) >= _MIN_SAMPLE * _SAMPLE_STRIDE:
        sample, sample_before = values[::_SAMPLE_STRIDE].copy(), before[::_SAMPLE_STRIDE]
        gain = _cost(difference(sample, sample_before, base.id)) / _cost(_alone(sample, dtype))
        if abs(gain - 1) > 0.02:  # otherwise too close to call from a sample
            return difference(values, before, base.id) if gain < 1 else _alone(values, dtype)
    return min(_alone(values, dtype), difference(values, before, base.id), key=_cost)


def element_width(dtype: str | None) -> int:
    """A complex number counts as two floats."""
    return ITEM_BYTES.get(dtype or "", 1) // (2 if dtype and dtype.startswith("complex") else 1)


def difference(
    values: Array, before: Array, base_id: bytes, arrangement: Arrangement = Arrangement.PLANES
) -> Block:
    change = values - before
    if arrangement == Arrangement.SPARSE:
        payload = planes.pack_sparse(change)
    else:
        change += bias(values.itemsize)
        if arrangement == Arrangement.GROUPED:
            # The same step is many units in the last place of a small weight, and few of a large.
            exponents = _exponents(before)
            payload = planes.pack(change[exponents.argsort(kind="stable")], _cuts(exponents))
        else:
            payload = planes.pack(change)
    return Block(Prediction.BASE, arrangement, values.itemsize, values.nbytes, payload, base_id)


def load(locate: Locate, id: bytes) -> bytes:
    """A block's bytes, checked against its id."""
    values = None
    try:
        for link in reversed(chain(locate, id)):
            values = decode(read_block(locate, link), values)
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
    else:
        values = unpacker.take(count, width)
        values -= bias(width)
    if block.arrangement == Arrangement.GROUPED:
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
