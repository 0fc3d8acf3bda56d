"""One object as a node, which still holds the objects that it refers to. The kinds are:

named      a library's global, class or function, by its module and name
module     by its name
class      one of the project's, or one with no importable name, and its class variables
function   its code, closure and defaults; `cell` is one variable of a closure
generator  its code, variables and position
object     a container, or an instance of a class that is written in Python
partial    an object of which only some attributes are state
reduced    anything that Python can pickle: a callable, its arguments, and a state
text       long text or bytes
tensor     a view of a block of memory; so is `array`. A `mapped` array is a view of a file
irregular  a sparse or quantized tensor, as `torch.save` writes it
file       its path, mode and position
workers    the iterator of a DataLoader that has worker processes
kept       what the set-up makes again, such as a logger
handle     an open database, which the set-up or its first use opens again
opaque     state that cannot be read. A resume is then not exact
unchanged  large data that is as the set-up left it, by its digest. capture.py decides that
element    an item of unchanged data that something else refers to. capture.py decides that too
"""

from __future__ import annotations

import ast
import copyreg
import gc
import io
import itertools
import operator
import os
import re
import sys
import weakref
from collections import OrderedDict
from collections.abc import MappingView
from contextlib import suppress
from functools import cache
from tempfile import TemporaryDirectory
from types import (
    CellType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

from ..attributes import attributes_of, slots_of
from ..trainer import Unsavable
from . import functions, libraries, memory
from .graph import Node
from .libraries import entry_for, name_of
from .memory import torch

BASES = {b.__name__: b for b in (object, list, tuple, dict, OrderedDict, set, frozenset)}
WORKERS_ITERATOR = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
TENSOR_FIELDS = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_SHARDED = tuple(libraries.SHARDED)
_CACHED = type(cache(len))
_DRAWS = re.compile("rand|rng|(^|_|^r)sample$|choice|shuffle|permutation|Generator")


def node(kind: str, facts: Any = None, parts: dict[str, Any] | None = None) -> Node:
    return Node(kind, facts, parts or {}, [], [])


def describe(value: Any, global_owners: dict[int, str]) -> Node:
    """Raises Unsavable if a snapshot that lacked it would be of no use."""
    kind: Any = type(value)
    if kind in (str, bytes):
        return node("text", value)
    if entry := entry_for(kind, _SHARDED):
        library = next(v for k, v in libraries.SHARDED.items() if entry.startswith(k))
        raise Unsavable(f"its weights are spread over ranks, by {library}")
    if issubclass(kind, ModuleType):
        return node("module", value.__name__)
    is_state = issubclass(kind, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, tuple))
    if name := _own_name(value) or (not is_state and libraries.global_name(value, global_owners)):
        return node("named", name)
    try:
        return _describe(value, kind)
    except Exception:
        is_generator = kind is GeneratorType
        return node("opaque", f"generator, {value.__qualname__}" if is_generator else name_of(kind))


def _own_name(value: Any) -> tuple[str, str] | None:
    if issubclass(type(value), (type, FunctionType)) and not libraries.is_projects(value):
        name = value.__module__, value.__qualname__
        if libraries.look_up(*name, imports=False) is value:
            return name
    return None


def _describe(value: Any, kind: Any) -> Node:
    if issubclass(kind, type):
        return _class(value)
    if kind is FunctionType:
        return _function(value)
    if kind is GeneratorType:
        return node("generator", *functions.describe_generator(value))
    if kind is _CACHED and _has_cached_draws(value):
        return node("opaque", "cache of random draws")
    if kind is CellType:
        with suppress(ValueError):
            return node("cell", None, {"": value.cell_contents})
        return node("cell")
    if issubclass(kind, torch.Tensor):
        return _tensor(value)
    if "numpy" in sys.modules and kind in (sys.modules["numpy"].ndarray, _memmap()):
        return _reduced(value) if value.dtype.hasobject else _array(value)
    if issubclass(kind, WORKERS_ITERATOR):
        return _reduced(iter(())) if value._shutdown else node("workers")
    if kind in _FILES:
        return _file(value)
    if entry := entry_for(kind, tuple(libraries.ATTRIBUTES)):
        parts = {k: v for k, v in vars(value).items() if k in libraries.ATTRIBUTES[entry]}
        return node("partial", entry, {"__class__": kind} | dict(sorted(parts.items())))
    is_globals = kind is dict and "__builtins__" in value
    if kind is TemporaryDirectory and os.path.isdir(value.name) and os.listdir(value.name):
        return node("opaque", "temporary folder with files in it")  # the set-up makes a new one
    if entry_for(kind, libraries.HANDLES):
        return node("handle", name_of(kind))
    is_closed = issubclass(kind, io.IOBase) and value.closed
    if is_globals or is_closed or libraries.has_no_state(value):
        return node("kept", name_of(kind))
    if entry_for(kind, libraries.OUT_OF_REACH) or _owns_a_resource(kind):
        return node("opaque", name_of(kind))
    base = None if entry_for(kind, libraries.VALUES) else _python_base(kind)
    return _object(value, base) if base else _reduced(value)


def _has_cached_draws(function: Any) -> bool:
    """A cache fills again by itself, but with other values if its function draws them."""
    names = getattr(getattr(function.__wrapped__, "__code__", None), "co_names", ())
    return bool(function.cache_info().currsize) and any(map(_DRAWS.search, names))


@cache
def _owns_a_resource(kind: Any) -> bool:
    """Such an object may hold a pointer or a descriptor, as a number that must not be restored."""
    finalizer = getattr(kind, "__del__", None)
    if type(finalizer) is not FunctionType or libraries.is_projects(finalizer):
        return False
    return not libraries.is_in(libraries.HARMLESS_FINALIZERS, finalizer.__module__)


@cache
def _python_base(kind: Any) -> type | None:
    """The one of BASES that it extends, if all that it adds is written in Python."""
    for base in kind.__mro__:
        is_native = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        is_native |= getattr(vars(base).get("__new__"), "__self__", None) is base
        if is_native and (base.__basicsize__ > object.__basicsize__ or base is object):
            break
    room = (len(slots_of(kind)) + 2) * tuple.__itemsize__  # with a dict and weak references
    is_plain = base in BASES.values() and kind.__basicsize__ <= base.__basicsize__ + room
    return base if is_plain else None


def _object(value: Any, base: Any) -> Node:
    kind: Any = type(value)
    attributes = attributes_of(value)
    parts: dict[str, Any] = {} if kind is base else {"__class__": kind}
    if attributes or (attributes is not None and kind is not base):
        parts["__dict__"] = attributes  # which may be shared, as by `vars(args)`
    for name, slot in slots_of(kind).items():
        with suppress(AttributeError):
            parts[name] = slot.__get__(value)
    facts = base.__name__, name_of(kind), _layout(value) if issubclass(kind, torch.nn.Module) else 0
    if issubclass(base, dict):
        return Node("object", facts, parts, list(base.keys(value)), list(base.values(value)))
    return Node("object", facts, parts, [], [] if base is object else list(base.__iter__(value)))


def _layout(module: Any) -> list[Any]:
    """What shows that new arguments or code have made another model."""
    weights = (w for w in module._parameters.values() if w is not None)
    return [
        *module._modules,
        *(tuple(w.shape) for w in weights if not torch.nn.parameter.is_lazy(w)),
    ]


def _class(kind: Any) -> Node:
    has_state = libraries.is_projects(kind) and not entry_for(kind, libraries.VALUES)
    variables = {
        name: value
        for name, value in (vars(kind).items() if has_state else ())
        if not name.startswith(("__", "_abc_"))
        if type(value) is FunctionType or not hasattr(type(value), "__get__")
    }
    is_parametrized = kind.__module__ == torch.nn.utils.parametrize.__name__
    bases = {"__bases__": kind.__bases__} if has_state or is_parametrized else {}
    return node("class", (kind.__module__, kind.__qualname__), variables | bases)


def _function(function: Any) -> Node:
    module = function.__globals__.get("__name__", "")
    if libraries.is_in(libraries.OUTPUT + libraries.UNCHANGING, module):
        inner = {k: v for k, v in vars(function).items() if k == "__wrapped__"}  # if compiled
        return node("kept", f"{module}.{function.__code__.co_name}", inner)
    parts = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    parts |= {name: getattr(function, name) for name in functions.ATTRIBUTES}
    return node("function", functions.code_key(function.__code__, module), parts)


def _tensor(tensor: Any) -> Node:
    if type(tensor).__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
        raise TypeError
    is_irregular = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    if is_irregular or tensor.layout != torch.strided:
        saved = io.BytesIO()
        torch.save(tensor, saved)
        return node("irregular", saved.getvalue())
    facts = {
        "view": (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride()),
        "requires_grad": tensor.requires_grad,
        "is_leaf": tensor.is_leaf,
    }
    own = {name: getattr(tensor, name) if tensor.is_leaf else None for name in TENSOR_FIELDS}
    return node("tensor", facts, {"__class__": type(tensor)} | own | vars(tensor))


def _memmap() -> Any:
    return sys.modules["numpy"].memmap


def _array(array: Any) -> Node:
    facts = {"view": (array.shape, array.strides), "is_writeable": array.flags.writeable}
    whole = memory.span_of(array).array
    if type(whole) is _memmap() and whole.filename and whole.mode != "c":
        mode = "r" if whole.mode == "r" else "r+"
        facts["file"] = os.fspath(whole.filename), mode, whole.offset, whole.nbytes
        facts["offset"] = memory.address_of(array) - memory.address_of(whole)
    return node("mapped" if "file" in facts else "array", facts, {"dtype": array.dtype})


def _file(file: Any) -> Node:
    """Python hides the position of a text file while a `for` reads it, so that one is opaque."""
    facts = {"mode": file.mode, "encoding": getattr(file, "encoding", None), "path": os.devnull}
    if not file.closed:
        facts["path"] = os.readlink(f"/proc/self/fd/{file.fileno()}")
        if file.readable():
            facts["position"] = file.tell()
    return node("file", facts | {"is_closed": file.closed})


def _reduced(value: Any) -> Node:
    kind = type(value)
    recipe: Any
    if kind is MethodType:
        recipe = MethodType, (value.__func__, value.__self__)
    elif kind is weakref.ref:
        if value() is None:
            return node("kept", name_of(kind))
        recipe = weakref.ref, (value(),)
    elif kind is itertools.count:  # Python 3.14 pickles nothing of itertools
        recipe = kind, ast.literal_eval(f"({repr(value).removeprefix('count(')[:-1]},)")
    elif kind is MappingProxyType:
        recipe = kind, tuple(gc.get_referents(value))
    elif issubclass(kind, MappingView):
        method = operator.methodcaller(kind.__name__.rpartition("_")[2])
        recipe = method, tuple(gc.get_referents(value))
    else:
        recipe = copyreg.dispatch_table.get(kind, operator.methodcaller("__reduce_ex__", 4))(value)
    if isinstance(recipe, str):  # a global that pickle would look up
        return node("kept", name_of(kind))
    call, arguments, state, items, entries = (*recipe, None, None, None)[:5]
    if call is itertools.islice and len(recipe[1]) == 2:  # it has ended, and would not say so again
        return _reduced(iter(()))
    if call is iter:  # that of a dict or set comes back as a list's, which has a position
        state = state or 0
    pairs = list(entries or ())
    parts = {"call": call, "arguments": arguments, "state": state}
    keys, values = [key for key, _ in pairs], [item for _, item in pairs]
    return Node("reduced", None, parts, keys, values or list(items or ()))
