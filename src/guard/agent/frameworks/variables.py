"""The state that a framework's checkpoint leaves out: what has changed in the script's objects.

Only what has changed since training began is saved, so data that is only read takes no room, and an
argument that is changed for a resume stays changed. Plain data and random generators are put back.
Any other change is noticed, and makes the resume inexact.
"""

from __future__ import annotations

import copy
import linecache
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from .. import garbage, project
from ..attributes import attributes_of, slots_of
from ..loops import libraries, library_attributes
from . import digests
from .digests import CONTAINERS, RANDOM_GENERATORS, SCALARS

# Their objects are the framework's to save, and are not followed,
_FRAMEWORKS = (
    *("torch", "accelerate", "datasets", "transformers", "tqdm", "tensorflow", "jax"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "keras"),
)
# except for these, in which a script may keep state.
_FOLLOWED_CLASSES = {
    *("Module", "Layer", "Optimizer", "LightningDataModule", "DataLoader", "Dataset", "Sampler"),
    *("DataCollatorMixin", "RemoveColumnsCollator"),
}
_IGNORED = (
    *libraries.HANDLES,
    *libraries.TABLES,
    "builtins.module",
    "builtins.mappingproxy",
    "_io",
    "io",
)
_MAX_ITEMS = 1000  # of a container that is followed
_MAX_COPIED_BYTES = 1 << 20  # of one value


class Variable(NamedTuple):
    """`holder[key]` if the holder is a container, or else its attribute."""

    holder: Any
    key: Any
    value: Any
    parent: str  # the path of the object that it is in
    kind: str  # "data"; "object", which has variables of its own; or "opaque"
    digest: Any  # NaN, which equals nothing, if there is no telling whether it has changed


Changes = dict[str, Any]  # by path, a Variable with no holder, or None for one that has gone


class Variables:
    def __init__(self, left_out: Callable[[], Iterable[Any]] = tuple) -> None:
        self._left_out = left_out
        self._roots: dict[str, Any] = {}
        self._first: dict[str, Any] = {}  # digests, by path
        self._first_scalars: dict[str, Any] = {}
        self.cost_s = 0.0  # the CPU time that it last took to look at them all

    @garbage.uncollected()
    def add(self, roots: dict[str, Any]) -> None:
        """Follow these objects too. What a new one holds now counts as unchanged."""
        new = {name for name, root in roots.items() if self._roots.get(name) is not root}
        if new:
            self._roots |= roots
            self._first = {k: v for k, v in self._first.items() if _root_of(k) not in new}
            found = {k: v for k, v in self._find().items() if _root_of(k) in new}
            self._first |= {k: v.digest for k, v in found.items()}
            self._first_scalars |= {
                k: v.value for k, v in found.items() if type(v.value) in SCALARS
            }

    @garbage.uncollected()
    def changes(self) -> Changes:
        """Large values are not copied. So `unsaved` tells whether they have changed again."""
        live, copies = self._find(), dict[int, Any]()
        found: Changes = {path: None for path in self._first if path not in live}
        for path, variable in live.items():
            if self._first.get(path) != variable.digest:
                found[path] = _copy(variable, copies)
        return found

    def restore(self, changes: Changes) -> list[str]:
        """Put the changes back. Returns why the resume is not exact, if something still differs."""
        live, copies = self._find(), dict[int, Any]()
        for path, first in self._first_scalars.items():  # a checkpoint may hold an old setting
            if path not in changes and path in live and live[path].value is not first:
                _put(live[path].holder, live[path].key, first)
        for path, saved in changes.items():
            if saved and saved.kind == "data" and path in live:
                holder, key, current, *_ = live[path]
                _put(holder, key, _merge(current, saved.value, copies))
            elif saved and saved.kind == "data" and saved.parent in live and saved.key is not None:
                parent = live[saved.parent].value
                holder = parent if isinstance(parent, (dict, type)) else attributes_of(parent)
                _put(
                    parent if holder is None else holder,
                    saved.key,
                    copy.deepcopy(saved.value, copies),
                )
        now = {path: variable.digest for path, variable in self._find().items()}
        wanted = self._first | {path: saved and saved.digest for path, saved in changes.items()}
        return _reasons([path for path in wanted | now if wanted.get(path) != now.get(path)])

    def _find(self) -> dict[str, Variable]:
        """By path. Older roots come first, so that a new one changes no path."""
        began_s, left_out = time.thread_time(), set(map(id, self._left_out())) - {id(None)}
        found: dict[str, Variable] = {}
        paths = {id(root): name for name, root in self._roots.items()}
        for name, root in self._roots.items():
            found[name] = Variable(None, None, root, "", "object", "")
            queue = [(name, root)]
            for parent, above in queue:
                for holder, key, value in _contents(above):
                    kind: type = type(value)
                    is_ignored = libraries.entry_for(kind, _IGNORED) or libraries.has_no_state(
                        value
                    )
                    if id(value) in left_out or is_ignored:
                        continue
                    path = _path(parent, above, key)
                    found[path] = Variable(holder, key, value, parent, *_describe(value))
                    is_followed = found[path].kind == "object" and _is_followed(kind)
                    if is_followed and paths.setdefault(id(value), path) == path:
                        queue.append((path, value))
        self.cost_s = time.thread_time() - began_s
        return found


def unsaved(changes: Changes) -> list[str]:
    """Why a resume from these will not be exact."""

    def is_lost(saved: Variable) -> bool:
        is_stale = saved.kind == "data" and digests.of(saved.value) != saved.digest
        return is_stale or saved.kind == "opaque"

    return _reasons([path for path, saved in changes.items() if saved and is_lost(saved)])


def project_globals() -> dict[str, Any]:
    """Roots whose attributes are the globals of each of the project's modules.

    And one for each of a library's modules and globals in which the project assigns attributes.
    """
    roots: dict[str, Any] = {}
    for name, (holder, attributes) in library_attributes.assigned().items():
        roots[name.replace(".", "/")] = _Assigned(holder, attributes)
    for name, namespace in project.namespaces().items():
        root = roots[name.replace(".", "/")] = _Globals()
        root.__dict__ = namespace
    return roots


class _Globals:
    pass


@dataclass
class _Assigned:
    holder: Any
    names: set[str]


def named(objects: Iterable[Any]) -> dict[str, Any]:
    """Names for roots, which do not depend on the order of objects of different classes."""
    roots: dict[str, Any] = {}
    for one in objects:
        name = type(one).__name__
        while name in roots:
            name += "'"
        roots[name] = one
    return roots


def _reasons(paths: list[str]) -> list[str]:
    names = [path.removeprefix("__main__.") for path in paths[:1]]
    return [f"guard cannot restore `{name}`, which may change during training" for name in names]


def _root_of(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


def _path(parent: str, above: Any, key: Any) -> str:
    if not isinstance(above, CONTAINERS):
        return f"{parent}.{key}"
    return f"{parent}[{key if type(key) in SCALARS else list(map(id, above)).index(id(key))!r}]"


def _describe(value: Any) -> tuple[str, Any]:
    """A Variable's kind and digest."""
    kind: Any = type(value)
    number = digests.of(value)
    if hasattr(kind, "__next__") and not libraries.is_projects(kind):
        if getattr(value, "gi_frame", True) is None:
            return "opaque", "ended"
        return "opaque", getattr(value, "_num_yielded", number or float("nan"))
    if libraries.entry_for(kind, libraries.OUT_OF_REACH):
        return "opaque", float("nan")
    if number is not None:
        return "data", number
    if issubclass(kind, CONTAINERS):
        return "object", len(value)
    if issubclass(kind, (type, FunctionType)):
        return "object", value.__qualname__
    is_in_c = not (kind.__dictoffset__ or _slots(kind) or callable(value))
    if is_in_c and _is_followed(kind) and not hasattr(kind, "__get__"):
        return "opaque", float("nan")
    return "object", kind.__name__


@cache
def _is_followed(kind: type) -> bool:
    bases = (libraries.is_projects(b) or b.__name__ in _FOLLOWED_CLASSES for b in kind.__mro__)
    return any(bases) or not libraries.entry_for(kind, _FRAMEWORKS)


def _contents(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The holder, key and value of each thing that `value` holds."""
    kind: Any = type(value)
    if kind is _Assigned:
        found = library_attributes.values_of(value.holder, value.names)
        yield from ((value.holder, name, item) for name, item in found.items())
        return
    if issubclass(kind, (dict, list, tuple, deque)):
        items = value.items() if issubclass(kind, dict) else enumerate(value)
        if len(value) <= _MAX_ITEMS:
            yield from ((value, key, item) for key, item in list(items))
        return
    if issubclass(kind, (type, FunctionType)) and not libraries.is_projects(value):
        return
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with suppress(ValueError):  # it has no value yet
                yield cell, name, cell.cell_contents
    for name in _slots(kind):
        yield value, name, getattr(value, name, None)
    own = attributes_of(value) or {}
    for name, item in list(own.items()):
        if name in ("_parameters", "_buffers", "_modules"):
            yield from _contents(item)
        elif type(item) is MethodType and item.__func__ is getattr(kind, str(name), None):
            continue  # its own method, as Lightning leaves `forward` under DDP
        elif not str(name).startswith(("__", "_abc_")) and name not in _frameworks_names(kind):
            yield own if type(own) is dict else value, name, item


def _slots(kind: type) -> Any:
    if kind in (FunctionType, MethodType, partial):
        return ("__defaults__", "__self__", "__func__", "func", "args", "keywords")
    return slots_of(kind)


@cache
def _frameworks_names(kind: type) -> set[str]:
    """The attributes that hold a framework's caches and bookkeeping, or that its checkpoint has."""
    names: set[str] = set()
    for base in kind.__mro__:
        if libraries.is_in(_FRAMEWORKS, base.__module__):
            source = linecache.getlines(getattr(sys.modules[base.__module__], "__file__", ""))
            own = set(re.findall(r"\bself\.(\w+)", "".join(source)))
            is_trainer = base.__module__ == "transformers.trainer"
            names |= {name for name in own if is_trainer or re.search("^_|_function$", name)}
            if base.__name__ == "Optimizer":
                names |= {"state", "param_groups", "defaults"}
    return names - {"_epoch", "_trainable"}


def _copy(variable: Variable, copies: dict[int, Any]) -> Variable:
    key = variable.key if type(variable.key) in SCALARS else None
    saved = variable._replace(holder=None, key=key, value=None)
    if variable.kind != "data":
        return saved
    digest = digests.Digest(variable.value)
    if max(digest.size, sum(array.nbytes for array in digest.arrays)) > _MAX_COPIED_BYTES:
        return saved._replace(value=variable.value)
    for tensor in filter(digests.is_tensor, digest.arrays):  # without what it is a view of
        copies.setdefault(id(tensor), tensor.detach().clone())
    try:
        return saved._replace(value=copy.deepcopy(variable.value, copies))
    except Exception:
        return saved._replace(kind="opaque")


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, (dict, list, deque)):
        holder[key] = value
    elif not isinstance(holder, tuple):
        with suppress(AttributeError):  # it is read-only, and `restore` will see if that matters
            setattr(holder, "cell_contents" if type(holder) is CellType else key, value)


def _merge(current: Any, saved: Any, copies: dict[int, Any]) -> Any:
    """A copy of `saved`, written into `current` if it can be, since other names may refer to it."""
    kind: Any = type(saved)
    if not isinstance(current, kind):
        return copy.deepcopy(saved, copies)
    is_shared = digests.is_tensor(current) and current.is_cpu and current.is_shared()
    if is_shared and project.rank_and_world_size()[1] > 1:  # spawned ranks begin with one memory
        return copy.deepcopy(saved, copies).share_memory_()
    if digests.is_array(saved) and (current.shape, current.dtype) == (saved.shape, saved.dtype):
        try:
            (current.data if digests.is_tensor(current) else current)[...] = saved
        except (RuntimeError, TypeError, ValueError):  # it is read-only
            return copy.deepcopy(saved, copies)
    elif isinstance(saved, dict):
        items = {key: _merge(current.get(key), one, copies) for key, one in saved.items()}
        current.clear()
        for key, item in items.items():  # a Counter's `update` would add
            current[key] = item
    elif isinstance(saved, (list, deque)):
        olds = current if len(current) == len(saved) else [None] * len(saved)
        merged = [_merge(old, one, copies) for old, one in zip(olds, saved)]
        current.clear()
        current.extend(merged)
    elif not libraries.entry_for(kind, RANDOM_GENERATORS):
        return copy.deepcopy(saved, copies)
    elif hasattr(saved, "bit_generator"):
        current.bit_generator.state = saved.bit_generator.state
    elif hasattr(saved, "setstate"):
        current.setstate(saved.getstate())
    else:
        current.set_state(saved.get_state())
    return current
