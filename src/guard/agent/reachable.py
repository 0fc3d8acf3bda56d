"""Finding the values that a framework's callbacks, model and loaders can reach, each by its path.

The project's own objects are followed in full, and so are modules, optimizers and whatever else has
a `state_dict`. In any other library's object, only random generators are looked for.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from . import digests, project

# Their private attributes are caches and bookkeeping, except for these.
_FRAMEWORKS = (
    *("builtins", "torch", "accelerate", "datasets", "transformers"),
    *("lightning", "pytorch_lightning", "keras", "ultralytics"),
)
_PRIVATE_STATE = frozenset(("_epoch", "_trainable", "_step_count"))
_MAX_OBJECTS = 1000  # in a container that is followed
_LIBRARY_DEPTH = 4


class Place(NamedTuple):
    """Where a value is: `holder[key]` if the holder is a dict or list, or else its attribute."""

    holder: Any
    key: Any
    value: Any
    parent: str  # the path of the object that it is in
    digest: Any  # of data or a generator; of any other object, a description
    kind: str  # "data", "generator", "object", or "opaque" for state that cannot be saved


def walk(
    roots: Mapping[str, Any], left_out: Mapping[int, Collection[str] | None], *, in_data: bool
) -> dict[str, Place]:
    """`left_out` has, by id, the names of an object's attributes to leave out; None for all of it.

    Unless `in_data`, a loader or dataset counts as a library's object.
    """
    found = {name: Place(None, None, root, "", "root", "object") for name, root in roots.items()}
    paths: dict[int, str] = {id(root): name for name, root in roots.items()}
    searched: set[int] = set()
    queue = deque((name, root, 0) for name, root in roots.items())
    while queue:
        parent, above, depth = queue.popleft()  # depth, in a library's objects
        for name, holder, key, value in _children(above, left_out.get(id(above)) or ()):
            if left_out.get(id(value), ()) is None or (depth and type(value) in digests.SCALARS):
                continue
            path = f"{parent}{name}"
            role = _role(type(value), in_data)
            if role == "generator":
                digest = digests.of(generator_state(value))
                found[path] = Place(holder, key, value, parent, digest, role)
                continue
            digest, kind = (None, "object") if depth else _describe(value, role)
            if kind == "object" and id(value) not in paths:
                if not depth and role == "followed":
                    paths[id(value)] = path
                    queue.append((path, value, 0))
                elif depth < _LIBRARY_DEPTH and role != "code" and id(value) not in searched:
                    searched.add(id(value))
                    queue.append((path, value, depth + 1))
            if not depth:
                if kind == "object" and paths.get(id(value), path) != path:
                    digest = paths[id(value)]
                found[path] = Place(holder, key, value, parent, digest, kind)
    return found


def _describe(value: Any, role: str) -> tuple[Any, str]:
    kind = type(value)
    is_container = issubclass(kind, digests.CONTAINERS)
    try:
        if not (is_container and _holds_parameters(value)):
            return digests.of(value), "data"
    except digests.NotData:
        pass
    if is_container:
        return len(value), "object" if len(value) <= _MAX_OBJECTS else "opaque"
    if hasattr(kind, "__next__") and not hasattr(kind, "fileno") and role != "followed":
        return _iterator_position(value), "opaque"
    if kind is FunctionType and not project.is_project_file(value.__code__.co_filename):
        return value.__qualname__, "object" if "<" in value.__qualname__ else "data"
    return getattr(value, "__qualname__", "") if role == "code" else kind.__qualname__, "object"


def _holds_parameters(container: Any) -> bool:
    first = next(iter(container.values() if isinstance(container, dict) else container), None)
    return type(first).__name__ == "Parameter"


def _iterator_position(iterator: Any) -> Any:
    """Something that changes as it advances. NaN, which equals nothing, if there is no telling."""
    if hasattr(iterator, "_num_yielded"):
        return iterator._num_yielded
    if getattr(iterator, "gi_frame", True) is None:
        return "ended"
    return iterator.__length_hint__() if hasattr(iterator, "__length_hint__") else float("nan")


@cache
def _role(kind: type, in_data: bool) -> str:
    """One of "generator", "followed", "code" (a module or class) and "library"."""
    modules = [base.__module__ or "" for base in kind.__mro__]
    is_numpys = kind.__name__ in ("Generator", "RandomState") and "numpy.random" in modules[0]
    is_torchs = (modules[0], kind.__name__) == ("torch._C", "Generator")
    if is_numpys or is_torchs or (modules[0], kind.__name__) == ("random", "Random"):
        return "generator"
    if issubclass(kind, (ModuleType, type)):
        return "code"
    if any(name.startswith(("torch.utils.data", "accelerate.data_loader")) for name in modules):
        is_iterator = hasattr(kind, "_next_data")
        return "followed" if in_data and not is_iterator else "library"
    if any(name.startswith("keras.src.trainers.data_adapters") for name in modules):
        return "followed" if in_data else "library"
    is_plain = issubclass(kind, (*digests.CONTAINERS, FunctionType, MethodType, partial))
    has_state = hasattr(kind, "load_state_dict") or "keras.src.layers.layer" in modules
    is_record = kind.__name__.endswith("Namespace")
    return "followed" if is_plain or has_state or is_record or _is_projects(kind) else "library"


@cache
def _is_projects(kind: type) -> bool:
    return project.is_project_module(sys.modules.get(kind.__module__))


def _children(value: Any, left_out: Collection[str]) -> Iterator[tuple[str, Any, Any, Any]]:
    """The name, holder, key and value of each thing that `value` holds."""
    kind = type(value)
    if issubclass(kind, digests.CONTAINERS):
        if len(value) <= _MAX_OBJECTS and not issubclass(kind, (set, frozenset)):
            items = value.items() if issubclass(kind, dict) else enumerate(value)
            for number, (key, item) in enumerate(list(items)):
                yield f"[{key if type(key) in digests.SCALARS else number!r}]", value, key, item
    elif kind is FunctionType:
        if project.is_project_file(value.__code__.co_filename):
            yield from _function_children(value)
    elif kind is MethodType:
        yield from ((f".{name}", value, name, getattr(value, name)) for name in _METHOD_PARTS)
    elif kind is partial:
        yield from ((f".{name}", value, name, getattr(value, name)) for name in _PARTIAL_PARTS)
    elif issubclass(kind, type):
        for name, item in list(vars(value).items()):
            if not name.startswith(("__", "_abc_")) and not hasattr(type(item), "__get__"):
                yield f".{name}", value, name, item
    else:
        yield from _attributes(value, left_out)


_METHOD_PARTS, _PARTIAL_PARTS = ("__self__", "__func__"), ("func", "args", "keywords")


def _function_children(function: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield f".{name}", cell, "cell_contents", cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    yield ".__defaults__", function, "__defaults__", function.__defaults__
    yield from ((f".{name}", vars(function), name, item) for name, item in vars(function).items())


def _attributes(value: Any, left_out: Collection[str]) -> Iterator[tuple[str, Any, Any, Any]]:
    kind = type(value)
    try:
        own = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        own = {}
    is_module, private = kind is ModuleType, _private_names(kind)
    for name, item in list(own.items()):
        if name in ("_parameters", "_buffers", "_modules") and isinstance(item, dict):
            yield from ((f".{key}", item, key, one) for key, one in list(item.items()))
        elif name not in left_out and isinstance(name, str) and not name.startswith("__"):
            if is_module or not name.startswith("_") or name in private:
                yield f".{name}", own, name, item
    for name in getattr(kind, "__slots__", ()) if _is_projects(kind) else ():
        if not name.startswith("__") and hasattr(value, name):
            yield f".{name}", value, name, getattr(value, name)


@cache
def _private_names(kind: type) -> frozenset[str]:
    bases = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _FRAMEWORKS)
    return _PRIVATE_STATE.union(*map(names_used_by, bases))


@cache
def names_used_by(kind: type) -> frozenset[str]:
    """The attribute names in the code of this class's own methods."""
    codes = []
    for member in vars(kind).values():
        for function in (member, member.fget if type(member) is property else None):
            while type(function) is FunctionType:
                codes.append(function.__code__)
                function = vars(function).get("__wrapped__")
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return frozenset(name for code in codes for name in code.co_names)


def project_roots() -> dict[str, Any]:
    """The project's modules and their classes, whose variables any callback can change."""
    roots: dict[str, Any] = {}
    for name, module in sorted(project.project_modules().items()):
        roots[name] = module
        for key, value in vars(module).items():
            if issubclass(type(value), type) and value.__module__ == module.__name__:
                roots[f"class {name}.{key}"] = value
    return roots


def generator_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return (
        list(generator.getstate()[1]) if hasattr(generator, "getstate") else generator.get_state()
    )
