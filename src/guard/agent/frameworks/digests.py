"""Checksums of arrays and plain data, which cost little however large the value is."""

from __future__ import annotations

import pickle
import zlib
from collections import deque
from collections.abc import Iterable
from inspect import isroutine
from types import FunctionType, MethodType
from typing import Any

from ..loops import libraries

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
RANDOM_GENERATORS = (
    *("random.Random", "torch._C.Generator"),
    *("numpy.random.mtrand.RandomState", "numpy.random._generator.Generator"),
)

_MAX_BYTES = 1 << 25  # so that a number for each of ImageNet's images is read in full
_SAMPLED_ELEMENTS = 1 << 12
_VALUES = (*libraries.VALUES, *RANDOM_GENERATORS)


def is_tensor(value: object) -> bool:
    return hasattr(type(value), "untyped_storage")


def is_array(value: object) -> bool:
    """Whether it is a tensor, or an array of numpy's or JAX's."""
    return hasattr(type(value), "__array__") and hasattr(type(value), "itemsize")


def of(value: Any) -> int | None:
    return Digest(value).number


def of_weights(weights: Iterable[Any]) -> int | None:
    return of([zlib.crc32(_sample(weight, 0)) for weight in weights])


class Digest:
    """A checksum of a value's length and first 32 MiB. Arrays past half of that are sampled.

    `number` is None unless the value is data: something that a copy can stand for, unlike a model.
    """

    def __init__(self, value: Any) -> None:
        self.number: int | None = len(value) if isinstance(value, CONTAINERS) else 0
        self.size = 0  # of what has been read
        self.arrays: list[Any] = []
        try:
            _DataPickler(self, value).dump(value[:_MAX_BYTES] if type(value) is str else value)
        except Exception:
            self.number = self.number if self.size > _MAX_BYTES else None

    def write(self, data: bytes) -> None:
        self.number, self.size = zlib.crc32(data, self.number or 0), self.size + len(data)
        if self.size > _MAX_BYTES:
            raise OverflowError


class _DataPickler(pickle.Pickler):
    def __init__(self, digest: Digest, whole: Any) -> None:
        super().__init__(digest, 4)
        self.fast = True  # equal values then give equal bytes
        self._digest, self._whole = digest, whole

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if is_array(value) and (kind.__name__ != "Parameter" or value is self._whole):
            self._digest.arrays.append(value)
            self._digest.write(_sample(value, _MAX_BYTES // 2 - self._digest.size))
            return tuple, (tuple(value.shape),)
        if issubclass(kind, (type, FunctionType)):  # the script's own may hold state
            is_data = value is not self._whole or not libraries.is_projects(value)
        elif callable(value):  # pickle names a library's function to make a value
            is_data = value is not self._whole and isroutine(value) and kind is not MethodType
        else:
            has_attributes = kind.__dictoffset__ or libraries.is_projects(kind)
            is_data = issubclass(kind, CONTAINERS) or not has_attributes
        if not (is_data or libraries.entry_for(kind, _VALUES)):
            raise TypeError
        return NotImplemented


def _sample(array: Any, whole_bytes: int) -> bytes:
    try:
        array = array if is_tensor(array) else array.__array__()
        flat = array.detach().reshape(-1) if is_tensor(array) else array.flat
        is_whole = len(flat) * array.itemsize <= whole_bytes
        sample = flat[:: 1 if is_whole else len(flat) // _SAMPLED_ELEMENTS | 1]  # of all columns
        if is_tensor(array):  # numpy lacks bfloat16
            sample = (sample if sample.itemsize > 2 else sample.float()).numpy(force=True)
    except (RuntimeError, TypeError, ValueError):  # it is sparse, quantized or not yet made
        return b""
    return repr(of(sample.tolist())).encode() if sample.dtype.hasobject else sample.tobytes()
