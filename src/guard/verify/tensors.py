"""Compares two tensors element by element, a tile at a time so that memory use stays flat.

Elements are equal when their bits are: a NaN equals the same NaN, and -0.0 is not 0.0.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from guard.core.errors import GuardError
from guard.formats.base import ITEM_BYTES, Tensor
from guard.verify.findings import TensorDifference

Array = NDArray[Any]

_TILE_ELEMENTS = 1 << 18
_CHEAP_GAP_ELEMENTS = 4096  # reading through a gap this long costs about as much as one more read
_BITS_DTYPES = {1: "u1", 2: "<u2", 4: "<u4", 8: "<u8", 16: "V16"}
# Bits of mantissa, and the exponent's bias.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7),
    "float8_e4m3fnuz": (3, 8),
    "float8_e5m2": (2, 15),
    "float8_e5m2fnuz": (2, 16),
}


def compare_tensors(
    a: Tensor, file_a: BinaryIO, b: Tensor, file_b: BinaryIO, on_bytes: Callable[[int], None]
) -> TensorDifference | None:
    """How the tensors differ, or None if they are equal. `on_bytes` gets each tile's size."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return TensorDifference(
            name=a.name, problem=f"{_type_and_shape(a)} against {_type_and_shape(b)}"
        )
    if _is_packed(a) or _is_packed(b):
        return compare_tensors(_as_bytes(a), file_a, _as_bytes(b), file_b, on_bytes)
    differing = non_finite = 0
    largest: float | None = None
    for tile_a, tile_b in _tiles(a, b):
        bits_a, bits_b = _read(tile_a, file_a), _read(tile_b, file_b)
        unequal = bits_a != bits_b
        if unequal.any():
            distances = _distances(bits_a[unequal], bits_b[unequal], a.dtype)
            finite = distances[np.isfinite(distances)]
            differing += distances.size
            non_finite += distances.size - finite.size
            if finite.size:
                largest = max(largest or 0, finite.max().item())
        on_bytes(bits_a.nbytes)
    if not differing:
        return None
    return TensorDifference(
        name=a.name,
        elements=math.prod(a.shape),
        differing_elements=differing,
        non_finite_elements=non_finite,
        max_abs_difference=largest,
    )


def _type_and_shape(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _is_packed(tensor: Tensor) -> bool:
    """Whether its elements have a size that guard cannot index, such as half a byte."""
    end_bytes = (tensor.storage_offset + _span(tensor)) * tensor.item_bytes
    return tensor.dtype not in ITEM_BYTES or (
        0 not in tensor.shape and end_bytes > tensor.size_bytes
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    shape = (tensor.size_bytes,)
    return replace(tensor, dtype="uint8", shape=shape, strides=(1,), storage_offset=0)


def _span(view: Tensor) -> int:
    """The number of storage elements from the view's first element to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))


def _outer_axis(view: Tensor) -> int:
    """The axis with the largest stride, among those longer than 1."""
    return max(range(len(view.shape)), key=lambda axis: (view.shape[axis] > 1, view.strides[axis]))


def _halves(view: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    def part(start: int, length: int) -> Tensor:
        shape = (*view.shape[:axis], length, *view.shape[axis + 1 :])
        offset = view.storage_offset + start * view.strides[axis]
        return replace(view, shape=shape, storage_offset=offset)

    half = view.shape[axis] // 2
    return part(0, half), part(half, view.shape[axis] - half)


def _tiles(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Split both tensors alike into views of at most `_TILE_ELEMENTS`."""
    count = math.prod(a.shape)
    if count > _TILE_ELEMENTS:
        # If one is transposed relative to the other, square tiles keep the reads of both long.
        axis = _outer_axis(a) if _outer_axis(a) == _outer_axis(b) else a.shape.index(max(a.shape))
        for halves in zip(_halves(a, axis), _halves(b, axis), strict=True):
            yield from _tiles(*halves)
    elif count:
        yield a, b


def _read(view: Tensor, file: BinaryIO) -> Array:
    """The bits of the view's elements, in its shape."""
    span, item_bytes = _span(view), view.item_bytes
    if span > 2 * math.prod(view.shape) + _CHEAP_GAP_ELEMENTS:
        axis = _outer_axis(view)
        return np.concatenate([_read(half, file) for half in _halves(view, axis)], axis)
    file.seek(view.offset + view.storage_offset * item_bytes)
    data = file.read(span * item_bytes)
    if len(data) < span * item_bytes:
        raise GuardError(f"a checkpoint shrank while its tensor {view.name} was read")
    strides = [
        s * item_bytes if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)
    ]
    return np.ndarray(view.shape or (1,), _BITS_DTYPES[item_bytes], data, strides=strides or None)


def _distances(bits_a: Array, bits_b: Array, dtype: str) -> Array:
    """The absolute difference of each pair of elements."""
    with np.errstate(all="ignore"):
        a, b = _numbers(bits_a, dtype), _numbers(bits_b, dtype)
        # Read as unsigned, the difference of two integers is exact even where it overflows.
        distances: Array = (
            (np.maximum(a, b) - np.minimum(a, b)).view(bits_a.dtype)
            if a.dtype.kind in "iu"
            else np.abs(a - b)
        )
    return distances


def _numbers(bits: Array, dtype: str) -> Array:
    """Decode raw bits of `dtype` as numbers that numpy can subtract."""
    if dtype.startswith("float8"):
        return np.asarray(_float8_values(dtype)[bits])
    if dtype == "bfloat16":
        return np.asarray(bits.astype("<u4") << 16).view("<f4").astype(np.float64)
    if dtype == "complex32":
        return bits.view("<f2").astype(np.float64).view(np.complex128)
    if dtype == "bool":
        return bits
    numbers = bits.view(dtype.removeprefix("q"))
    is_integer = numbers.dtype.kind in "iu"
    return numbers if is_integer else numbers.astype(np.result_type(numbers, np.float64))


@cache
def _float8_values(dtype: str) -> Array:
    """The value of each of the 256 codes, with NaN for the infinities too."""
    codes = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    mantissa_bits, bias = _FLOAT8[dtype]
    exponent, mantissa = np.divmod(codes & 127, 1 << mantissa_bits)
    size = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype.endswith("fnuz"):
        special = codes == 128
    else:
        special = (codes & 127) == 127 if dtype.endswith("fn") else exponent == 31
    return np.where(special, np.nan, np.where(codes > 127, -size, size))
