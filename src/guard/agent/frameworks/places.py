"""Finding the values that a script's model, callbacks and loaders hold, each by its path."""

from __future__ import annotations

import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from linecache import getlines
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from ..loops import libraries
from . import digests

# Their objects are the framework's to save. Only random generators are looked for in them,
_FRAMEWORKS = (
    *("torch", "accelerate", "datasets", "transformers", "pandas", "tqdm", "tensorflow", "jax"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "keras"),
)
# except in these, which a script may change.
_OPEN_CLASSES = {"Module", "Layer", "Optimizer", "LightningDataModule"}
_PRIVATE_STATE = {"_epoch", "_trainable"}
_IGNORED = (*libraries.OUTPUT, *libraries.UNCHANGING, "builtins.module", "_io", "io")
_GENERATORS = (
    *("random.Random", "torch._C.Generator"),
    *("numpy.random.mtrand.RandomState", "numpy.random._generator.Generator"),
)
_MAX_ITEMS = 1000  # of a container that is followed


class Place(NamedTuple):
    """Where a value is: `holder[key]` if the holder is a container, or else its attribute."""

    holder: Any
    key: Any
    value: Any
    parent: str  # the path of the object that it is in
    kind: str  # "data", "generator", "object", or "opaque" for state that cannot be read
    digest: Any


def find(roots: Mapping[str, Any], left_out: set[int]) -> dict[str, Place]:
    """Every place that the roots lead to, but not by way of an object whose id is `left_out`."""
    found = {name: Place(None, None, root, "", "object", None) for name, root in roots.items()}
    paths = {id(root): name for name, root in roots.items()}
    queue = [(name, root, True) for name, root in roots.items()]
    for parent, above, is_open in queue:
        for holder, key, value in _contents(above):
            if id(value) in left_out or libraries.entry_for(type(value), _IGNORED):
                continue
            path = _path(parent, above, key)
            kind, digest = _describe(value, is_open)
            if kind == "object" and paths.setdefault(id(value), path) != path:
                digest = paths[id(value)]
            elif kind == "object" and not _is_library_code(value):
                queue.append((path, value, _is_open(type(value), is_open)))
            if is_open or kind == "generator":
                found[path] = Place(holder, key, value, parent, kind, digest)
    return found


def _path(parent: str, above: Any, key: Any) -> str:
    if not isinstance(above, digests.CONTAINERS):
        return f"{parent}.{key}"
    is_plain = type(key) in digests.SCALARS
    return f"{parent}[{key if is_plain else list(map(id, above)).index(id(key))!r}]"


def _describe(value: Any, is_open: bool) -> tuple[str, Any]:
    kind: type = type(value)
    if libraries.name_of(kind) in _GENERATORS:
        return "generator", digests.of(_generator_state(value))
    if not is_open:
        return "data" if kind in digests.SCALARS or digests.is_array(value) else "object", None
    with suppress(digests.NotData):
        return "data", digests.of(value)
    if issubclass(kind, digests.CONTAINERS):
        return "object", len(value)
    if hasattr(kind, "__next__") and not libraries.is_projects(kind):
        return "opaque", _iterator_position(value)
    if libraries.entry_for(kind, libraries.OUT_OF_REACH):
        return "opaque", float("nan")
    if issubclass(kind, (type, FunctionType)):
        return "object", value.__qualname__
    is_code = callable(value) or hasattr(kind, "__get__")
    if is_code or hasattr(value, "__dict__") or _slots(kind) or not _is_open(kind, True):
        return "object", kind.__qualname__
    try:  # it is written in C
        return "object", digests.of(pickle.dumps(value))
    except Exception:
        return "opaque", float("nan")


def _generator_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _iterator_position(iterator: Any) -> Any:
    """Something that changes as it advances. NaN, which equals nothing, if there is no telling."""
    if hasattr(iterator, "_num_yielded"):
        return iterator._num_yielded
    if getattr(iterator, "gi_frame", True) is None:
        return "ended"
    return iterator.__length_hint__() if hasattr(iterator, "__length_hint__") else float("nan")


def _is_library_code(value: Any) -> bool:
    return issubclass(type(value), (type, FunctionType)) and not libraries.is_projects(value)


@cache
def _is_open(kind: type, is_inside_open: bool) -> bool:
    """Whether all that an object of this class holds counts as the script's state."""
    if any(libraries.is_projects(base) or base.__name__ in _OPEN_CLASSES for base in kind.__mro__):
        return True
    return is_inside_open and not libraries.entry_for(kind, _FRAMEWORKS)


def _contents(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The holder, key and value of each thing that `value` holds."""
    kind: type = type(value)
    if issubclass(kind, digests.CONTAINERS):
        items = value.items() if issubclass(kind, dict) else enumerate(value)
        if len(value) <= _MAX_ITEMS and not issubclass(kind, (set, frozenset)):
            yield from ((value, key, item) for key, item in list(items))
        return
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with suppress(ValueError):  # it has no value yet
                yield cell, name, cell.cell_contents
    for name in _slots(kind):
        if hasattr(value, name):
            yield value, name, getattr(value, name)
    with suppress(AttributeError, TypeError):
        own = vars(value) if issubclass(kind, type) else object.__getattribute__(value, "__dict__")
        for name, item in list(own.items()):
            if name in ("_parameters", "_buffers", "_modules") and isinstance(item, dict):
                yield from _contents(item)
            elif not str(name).startswith(("__", "_abc_")) and name not in _left_out_names(kind):
                yield own if type(own) is dict else value, name, item


def _slots(kind: type) -> Any:
    if kind in (FunctionType, MethodType, partial):
        return ("__defaults__", "__self__", "__func__", "func", "args", "keywords")
    return getattr(kind, "__slots__", ()) if libraries.is_projects(kind) else ()


@cache
def _left_out_names(kind: type) -> set[str]:
    """The attributes that hold a framework's caches and bookkeeping, or that its checkpoint has."""
    names: set[str] = set()
    for base in kind.__mro__:
        if libraries.is_in(_FRAMEWORKS, base.__module__):
            own = _attribute_names(base.__module__)
            is_trainer = base.__module__ == "transformers.trainer"
            names |= {name for name in own if is_trainer or name.startswith("_")}
            if base.__name__ == "Optimizer":
                names |= {"state", "param_groups", "defaults"}
    return names - _PRIVATE_STATE


@cache
def _attribute_names(module: str) -> set[str]:
    source = "".join(getlines(getattr(sys.modules.get(module), "__file__", None) or ""))
    return set(re.findall(r"\bself\.(\w+)", source))
