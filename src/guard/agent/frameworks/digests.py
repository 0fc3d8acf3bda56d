"""Short digests of tensors, arrays and plain data, the same in every process.

A large value is sampled, so that a digest costs little whatever it is of.
"""

from __future__ import annotations

import marshal
import zlib
from collections import deque
from itertools import islice
from typing import Any

from ..loops.libraries import VALUES, entry_for

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
WHOLE_ELEMENTS = 2**21  # so that a number for each of ImageNet's images is read in full

_SAMPLED_ELEMENTS = 2**12
_SAMPLED_ITEMS = (1000, 30, 10, 5, 3, 3)  # of a container, by its depth


class NotData(Exception):
    """The value is, or holds, a parameter or an object that is no plain data."""


def is_tensor(value: object) -> bool:
    return hasattr(type(value), "untyped_storage")


def is_array(value: object) -> bool:
    """Whether it is a tensor, or an array of numpy's or JAX's."""
    return hasattr(type(value), "__array__") and hasattr(type(value), "nbytes")


def of(value: Any, depth: int = 0) -> int:
    """Raises NotData."""
    kind: type = type(value)
    if kind in SCALARS:
        return _checksum(value)
    if is_array(value) and not (depth and kind.__name__ == "Parameter"):
        return _of_array(value, WHOLE_ELEMENTS if depth < 2 else _SAMPLED_ELEMENTS)
    if issubclass(kind, CONTAINERS) and depth < len(_SAMPLED_ITEMS):
        return _of_container(value, depth)
    if entry_for(kind, VALUES) and not kind.__module__.startswith(("pandas", "PIL")):
        return _checksum(repr(value))
    raise NotData


def of_weights(weights: dict[str, Any]) -> int:
    return _checksum([_of_array(weight, _SAMPLED_ELEMENTS) for weight in weights.values()])


def _checksum(value: Any) -> int:
    return zlib.crc32(marshal.dumps(value, 2))  # later versions depend on what is interned


def _of_array(array: Any, whole_elements: int) -> int:
    try:
        flat = array.detach().reshape(-1) if is_tensor(array) else array.__array__().flat
        is_whole = len(flat) <= whole_elements
        sample = flat[:: 1 if is_whole else len(flat) // _SAMPLED_ELEMENTS | 1]  # of all columns
        if is_tensor(array):
            sample = (sample if sample.element_size() > 2 else sample.float()).numpy(force=True)
    except (RuntimeError, TypeError, ValueError):  # it is sparse, quantized or not yet made
        return 0
    if sample.dtype.hasobject:
        return of(sample.tolist(), 1)
    return zlib.crc32(sample.tobytes(), _checksum(tuple(array.shape)))


def _of_container(container: Any, depth: int) -> int:
    is_dict = isinstance(container, dict)
    items = container.items() if is_dict else container
    if depth == 0 and len(container) <= WHOLE_ELEMENTS and type(container) in (list, dict):
        values = [*container, *container.values()] if is_dict else container
        if set(map(type, values)).issubset(SCALARS):
            return _checksum(values)
    if isinstance(container, (set, frozenset)):
        items = sorted(container, key=repr)
    sample = list(islice(items, 0, None, len(container) // _SAMPLED_ITEMS[depth] + 1))
    if is_dict and any(is_array(key) for key, _ in sample):  # a copy would have other keys
        raise NotData
    values = [one for pair in sample for one in pair] if is_dict else sample
    return _checksum((len(container), [of(value, depth + 1) for value in values]))
