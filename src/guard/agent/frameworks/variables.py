"""The state that a framework's checkpoint leaves out: what has changed in the script's objects.

Only what has changed since training began is saved, so data that is only read costs nothing, and an
argument that is changed for a resume stays changed. Plain data and random generators are put back.
Any other change is noticed, and makes the resume inexact.
"""

from __future__ import annotations

import copy
import pickle
from collections import deque
from collections.abc import Callable
from types import CellType
from typing import Any

from . import digests, places
from .places import Place

# By path, each with a copy of its value and no holder. None for one that has gone.
Changes = dict[str, Any]

_MAX_COPIED_ITEMS = 10**6  # in one value
_MAX_COPIED_ELEMENTS = 2**14  # of a tensor


class Variables:
    def __init__(self, roots: Callable[[], tuple[dict[str, Any], set[int]]]) -> None:
        """`roots` gives the arguments of `places.find`."""
        self._roots = roots
        self._first: dict[str, Any] = {}

    def note(self) -> None:
        """What the roots that are new since the last call hold now counts as unchanged."""
        roots, left_out = self._roots()
        if any(name not in self._first for name in roots):
            old = set(self._first)
            found = places.find(roots, left_out).items()
            self._first |= {path: _stamp(one) for path, one in found if _root(path) not in old}

    def _find(self) -> dict[str, Place]:
        return places.find(*self._roots())

    def changes(self) -> Changes:
        """Large tensors are not copied. So `unsaved` tells whether they have changed again."""
        live = self._find()
        found: Changes = {path: None for path in self._first if path not in live}
        for path, place in live.items():
            if self._first.get(path) != _stamp(place):
                found[path] = _copy_of(place)
        return found

    def restore(self, changes: Changes) -> list[str]:
        """Put the changes back. Returns why the resume is not exact, if something still differs."""
        live = self._find()
        for path, saved in changes.items():
            if saved and saved.kind in ("data", "generator"):
                if path in live:
                    _put(live[path], saved)
                elif saved.parent in live and saved.key is not None:
                    _add(live[saved.parent].value, saved)
        now = {path: place.digest for path, place in self._find().items()}
        wanted = {path: stamp[0] for path, stamp in self._first.items()}
        wanted |= {path: saved and saved.digest for path, saved in changes.items()}
        return _reasons([path for path in wanted | now if wanted.get(path) != now.get(path)])


def unsaved(changes: Changes) -> list[str]:
    """Why a resume from these will not be exact."""

    def is_lost(saved: Place) -> bool:
        is_stale = saved.kind == "data" and digests.of(saved.value) != saved.digest
        return is_stale or saved.kind == "opaque"

    return _reasons([path for path, saved in changes.items() if saved and is_lost(saved)])


def _reasons(paths: list[str]) -> list[str]:
    names = [path.removeprefix("__main__.") for path in paths[:1]]
    return [f"guard cannot restore `{name}`, which may change during training" for name in names]


def _root(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


def _stamp(place: Place) -> tuple[Any, Any]:
    """A large tensor may be only sampled, so its count of writes matters too."""
    value = place.value
    is_counted = digests.is_tensor(value) and _is_large(value) and not value.is_inference()
    is_nan = place.digest != place.digest
    return place.digest, object() if is_nan else value._version if is_counted else None


def _is_large(tensor: Any) -> bool:
    return type(tensor).__name__.startswith("Uninit") or tensor.numel() > _MAX_COPIED_ELEMENTS


def _copy_of(place: Place) -> Place:
    key = place.key if type(place.key) in digests.SCALARS else None
    saved = place._replace(holder=None, key=key, value=None)
    try:
        if place.kind == "generator":
            return saved._replace(value=copy.deepcopy(place.value))
        if place.kind == "data":
            return saved._replace(value=_copy(place.value, iter(range(_MAX_COPIED_ITEMS))))
    except Exception:  # it is too large, or cannot be pickled
        return saved._replace(kind="opaque")
    return saved


def _copy(value: Any, allowance: Any) -> Any:
    """Raises StopIteration once the allowance of items is used up."""
    next(allowance)
    if type(value) in digests.SCALARS:
        return value
    if digests.is_tensor(value):
        return value.detach() if _is_large(value) else value.detach().clone()
    if not isinstance(value, digests.CONTAINERS) or isinstance(value, (set, frozenset)):
        return pickle.loads(pickle.dumps(value))
    if isinstance(value, tuple):
        items = [_copy(item, allowance) for item in value]
        return getattr(value, "_make", type(value))(items)
    empty = copy.copy(value)
    empty.clear()
    pickle.dumps(empty)
    if isinstance(value, dict):
        return _refill(empty, {key: _copy(item, allowance) for key, item in value.items()})
    return _refill(empty, [_copy(item, allowance) for item in value])


def _put(place: Place, saved: Place) -> None:
    if place.kind == saved.kind == "generator":
        _set_generator(place.value, saved.value)
    elif (value := _merge(place.value, saved.value)) is not place.value:
        if isinstance(place.holder, (dict, list, deque)):
            place.holder[place.key] = value
        elif not isinstance(place.holder, tuple):
            name = "cell_contents" if type(place.holder) is CellType else place.key
            setattr(place.holder, name, value)


def _add(parent: Any, saved: Place) -> None:
    holder = parent if isinstance(parent, (dict, type)) else getattr(parent, "__dict__", ())
    _put(saved._replace(holder=holder, value=object(), kind="object"), saved)


def _set_generator(generator: Any, saved: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = saved.bit_generator.state
    elif hasattr(generator, "setstate"):
        generator.setstate(saved.getstate())
    else:
        generator.set_state(saved.get_state())


def _merge(current: Any, saved: Any) -> Any:
    """A copy of `saved`, written into `current` if it can be, since other names may refer to it."""
    is_like = isinstance(current, type(saved))
    if digests.is_array(saved):
        if is_like and (current.shape, current.dtype) == (saved.shape, saved.dtype):
            try:
                (current.data if digests.is_tensor(current) else current)[...] = saved
                return current
            except (RuntimeError, TypeError, ValueError):  # it is read-only
                pass
    elif is_like and isinstance(saved, dict):
        return _refill(current, {key: _merge(current.get(key), one) for key, one in saved.items()})
    elif is_like and isinstance(saved, (list, deque, set)):
        olds = current if len(current) == len(saved) else [None] * len(saved)
        return _refill(current, [_merge(old, one) for old, one in zip(olds, saved)])
    return copy.deepcopy(saved)


def _refill(container: Any, items: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # a Counter's `update` would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container
