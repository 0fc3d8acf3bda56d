"""Short digests of tensors, arrays and plain data, the same in every process.

A large value is sampled, so that a digest costs little whatever it is of.
"""

from __future__ import annotations

import marshal
import zlib
from collections import deque
from itertools import islice
from typing import Any

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
WHOLE_ELEMENTS = 2**15  # of a larger tensor or array, this many are sampled

_WHOLE_SCALARS = 100_000
_SAMPLED_ITEMS = (100, 20, 8, 4, 2, 2)  # of a container, by its depth
_VALUE_PACKAGES = ("pathlib", "datetime", "decimal", "fractions")


class NotData(Exception):
    """The value is, or holds, an object that is no plain data."""


def is_tensor(value: object) -> bool:
    return hasattr(type(value), "untyped_storage")


def is_array(value: object) -> bool:
    """Whether it is numpy's or JAX's."""
    kind = type(value)
    return hasattr(kind, "__array__") and hasattr(kind, "nbytes") and not is_tensor(value)


def of(value: Any, depth: int = 0) -> int:
    """Raises NotData."""
    kind = type(value)
    if kind in SCALARS:
        return _checksum(value)
    if is_tensor(value):
        return _of_tensor(value)
    if is_array(value):
        return _of_array(value)
    if issubclass(kind, CONTAINERS) and depth < len(_SAMPLED_ITEMS):
        return _of_container(value, depth)
    if kind.__module__.partition(".")[0] in _VALUE_PACKAGES or hasattr(kind, "_member_map_"):
        return _checksum(repr(value))
    raise NotData


def of_weights(weights: dict[str, Any]) -> int:
    return _checksum([of(weight) for weight in weights.values()])


def _checksum(value: Any) -> int:
    return zlib.crc32(marshal.dumps(value, 2))  # later versions depend on what is interned


def _of_tensor(tensor: Any) -> int:
    try:
        flat = tensor.detach().reshape(-1)
        sample = flat.new_empty(0) if not len(flat) else flat[:: _stride(len(flat))]
        content = (
            sample.cpu().numpy(force=True) if flat.element_size() > 2 else sample.float().cpu()
        )
        return zlib.crc32(content.__array__().tobytes(), _checksum(tuple(tensor.shape)))
    except (RuntimeError, TypeError, ValueError):  # it is sparse, quantized or not yet made
        return 0


def _of_array(array: Any) -> int:
    try:
        sample = array.__array__().flat[:: _stride(array.size)]
    except RuntimeError:  # JAX has given its memory to another
        return 0
    if sample.dtype.hasobject:
        return of(sample.tolist(), 1)
    return zlib.crc32(sample.tobytes(), _checksum(tuple(array.shape)))


def _stride(count: int) -> int:
    """Odd, so that a sample does not keep to a few columns."""
    return 1 if count <= WHOLE_ELEMENTS else count // WHOLE_ELEMENTS + 1 | 1


def _of_container(container: Any, depth: int) -> int:
    items = container.items() if isinstance(container, dict) else container
    if isinstance(container, (set, frozenset)):
        items = sorted(container, key=repr) if len(container) <= _WHOLE_SCALARS else ()
    elif depth == 0 and len(container) <= _WHOLE_SCALARS and type(container) is list:
        if set(map(type, container)).issubset(SCALARS):
            return _checksum(container)
    sample = islice(items, 0, None, len(container) // _SAMPLED_ITEMS[depth] + 1)
    if isinstance(container, dict):
        found = [(of(key, depth + 1), of(item, depth + 1)) for key, item in sample]
        return _checksum((len(container), found))
    return _checksum((len(container), [of(item, depth + 1) for item in sample]))
