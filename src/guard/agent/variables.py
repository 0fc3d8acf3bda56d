"""The state that a framework's checkpoint leaves out: what has changed in the script's objects.

Only what has changed since training began is saved, so data that is only read costs nothing, and an
argument that is changed for a resume stays changed.
"""

from __future__ import annotations

import copy
import pickle
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from . import digests
from .reachable import Place

# By path: the `digest` (None if it has gone), and for what could be copied, its `value` and place.
Changes = dict[str, dict[str, Any]]

_MAX_COPIED_BYTES = 32 * 2**20  # of one value. A large tensor is not copied, and does not count.
_ITEM_BYTES = 64


class Variables:
    def __init__(self, walk: Callable[[], dict[str, Place]]) -> None:
        self._walk = walk
        self._first: dict[str, Any] = {}
        self._first_values: dict[str, Any] = {}  # those that cost nothing to keep
        for path, place in walk().items():
            self._first[path] = _stamp(place)
            value = place.value
            if place.kind == "data" and type(value) in (*digests.SCALARS, *digests.CONTAINERS):
                if type(value) in digests.SCALARS or not value:
                    self._first_values[path] = copy.copy(value)

    def changes(self) -> Changes:
        """Large tensors are not copied: before saving these later, call `without_stale`."""
        places = self._walk()
        found: Changes = {path: {"digest": None} for path in self._first if path not in places}
        for path, place in places.items():
            if not self._has_changed(path, place):
                continue
            change = found[path] = {"digest": place.digest, "is_lost": place.kind == "opaque"}
            if place.kind != "object" and not change["is_lost"]:
                try:
                    is_data = place.kind == "data"
                    value = _Copier().copy(place.value) if is_data else copy.deepcopy(place.value)
                    key = place.key if type(place.key) in digests.SCALARS else None
                    change.update(value=value, kind=place.kind, parent=place.parent, key=key)
                except Exception:  # too large, or of a kind that cannot be pickled
                    change["is_lost"] = True
        return found

    def _has_changed(self, path: str, place: Place) -> bool:
        return path not in self._first or self._first[path] != _stamp(place)

    def restore(self, changes: Changes) -> list[str]:
        """Put the changes back. Returns the paths of what still differs."""
        places = self._walk()
        for path, place in places.items():
            if path not in changes and path in self._first_values:
                if self._has_changed(path, place):  # by a hook that ran again
                    _put(place, copy.copy(self._first_values[path]))
        for path, change in changes.items():
            if "value" not in change:
                continue
            if path in places:
                _put(places[path], change["value"], change["kind"])
            elif (holder := _holder(places.get(change["parent"]))) is not None:
                empty = Place(holder, change["key"], object(), change["parent"], None, "object")
                _put(empty, change["value"], change["kind"])
        places = self._walk()
        differing = [
            path
            for path, change in changes.items()
            if change.get("is_lost")
            or change["digest"] != (places[path].digest if path in places else None)
        ]
        return differing + [
            path
            for path, place in places.items()
            if path not in changes
            and place.kind == "data"
            and place.digest != self._first.get(path, [None])[0]
        ]


def _holder(parent: Place | None) -> Any:
    value = parent.value if parent else None
    return value if isinstance(value, (dict, type)) else getattr(value, "__dict__", None)


def _stamp(place: Place) -> tuple[Any, Any]:
    """A large value is only sampled, so other signs of a change count too."""
    value = place.value
    if place.kind == "opaque" and isinstance(value, (list, deque)):
        return place.digest, hash(tuple(map(id, value)))
    if digests.is_tensor(value) and place.digest and value.numel() > digests.WHOLE_ELEMENTS:
        return place.digest, None if value.is_inference() else value._version
    return place.digest, None


def without_stale(changes: Changes) -> Changes:
    """`changes`, less any value that was not copied and has changed since."""
    return {
        path: {"digest": change["digest"], "is_lost": True} if _is_stale(change) else change
        for path, change in changes.items()
    }


def _is_stale(change: dict[str, Any]) -> bool:
    is_data = change.get("kind") == "data" and not callable(change["value"])
    return is_data and digests.of(change["value"]) != change["digest"]


def lost(changes: Changes) -> list[str]:
    return [path for path, change in changes.items() if change.get("is_lost")]


def reasons(paths: list[str]) -> list[str]:
    """Why a resume is not exact, if any of these could not be restored."""
    names = [path.removeprefix("__main__.") for path in paths[:1]]
    return [f"guard cannot restore `{name}`, which changed during training" for name in names]


class _Copier:
    def __init__(self) -> None:
        self._left_bytes = _MAX_COPIED_BYTES

    def copy(self, value: Any) -> Any:
        self._spend(_ITEM_BYTES)
        if type(value) in digests.SCALARS:
            return value
        if digests.is_tensor(value):
            if value.numel() > digests.WHOLE_ELEMENTS:
                return value.detach()
            self._spend(value.numel() * value.element_size())
            return value.detach().clone()
        if digests.is_array(value):
            self._spend(value.nbytes)
            return value.copy()
        if isinstance(value, (tuple, frozenset)):
            items = map(self.copy, value)
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if not isinstance(value, digests.CONTAINERS):
            pickle.dumps(value)
            return value
        empty: Any = copy.copy(value)
        empty.clear()
        pickle.dumps(empty)
        if isinstance(value, dict):
            return _refill(empty, {key: self.copy(item) for key, item in value.items()})
        return _refill(empty, [self.copy(item) for item in value])

    def _spend(self, count_bytes: int) -> None:
        self._left_bytes -= count_bytes
        if self._left_bytes < 0:
            raise MemoryError


def _put(place: Place, value: Any, kind: str = "data") -> None:
    if kind == "generator":
        value = _set_generator(place.value, value) if place.kind == kind else copy.deepcopy(value)
    else:
        value = _merge(place.value, value)
    if value is place.value:
        return
    if isinstance(place.holder, (dict, list, deque)):
        place.holder[place.key] = value
    elif not isinstance(place.holder, tuple):
        setattr(place.holder, place.key, value)


def _set_generator(generator: Any, saved: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = saved.bit_generator.state
    elif hasattr(generator, "setstate"):
        generator.setstate(saved.getstate())
    else:
        generator.set_state(saved.get_state())
    return generator


def _merge(current: Any, saved: Any) -> Any:
    """`saved`, written into `current` where it can be, since other names may refer to that."""
    if digests.is_tensor(saved) or digests.is_array(saved):
        return _merge_elements(current, saved)
    if type(current) is not type(saved) or not isinstance(saved, (dict, list, set, deque)):
        return _Copier().copy(saved)
    if isinstance(saved, dict):
        return _refill(current, {key: _merge(current.get(key), one) for key, one in saved.items()})
    olds = current if len(current) == len(saved) and type(saved) is list else [None] * len(saved)
    return _refill(current, [_merge(old, one) for old, one in zip(olds, saved)])


def _merge_elements(current: Any, saved: Any) -> Any:
    is_tensor = digests.is_tensor(saved)
    is_like = digests.is_tensor(current) if is_tensor else type(current) is type(saved)
    if is_like and (current.shape, current.dtype) == (saved.shape, saved.dtype):
        if is_tensor and not current.is_inference() and current.grad_fn is None:
            if current.is_contiguous() or current.requires_grad:
                current.data.copy_(saved)
                return current
        elif type(current) is sys.modules["numpy"].ndarray and current.flags.writeable:
            current[...] = saved
            return current
    return saved.clone() if is_tensor else saved.copy()


def _refill(container: Any, items: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # a Counter's `update` would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container
