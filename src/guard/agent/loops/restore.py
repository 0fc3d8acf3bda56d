"""Turning a saved graph back into objects.

An object that the set-up has made again is changed in place, since a library may hold it too, as
DDP holds the weights. Any other is made anew.
"""

from __future__ import annotations

import gc
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import CellType
from typing import Any

from .. import resume
from ..attributes import attributes_of, slots_of
from ..trainer import Unrestorable
from . import frames, functions, libraries, memory, pairing
from .baseline import is_weight
from .describe import BASES, TENSOR_FIELDS, WORKERS_ITERATOR
from .graph import Graph, Node, shown
from .memory import torch
from .stand_in import StandIn

_MISSING: Any = object()
_PARAMETRIZE = torch.nn.utils.parametrize
_IMMUTABLE = ("tuple", "frozenset")


class Restoration:
    """`pairs` gives the live node of each saved one that has one.

    With `has_changes`, the script has other arguments or code, whose data and attributes stay.
    Unless it `is_final`, more of the set-up is still to run.
    """

    def __init__(
        self,
        saved: Graph,
        live: Graph,
        pairs: dict[int, int],
        *,
        has_changes: bool = False,
        is_final: bool = True,
    ) -> None:
        self._saved, self._live, self._pairs = saved, live, pairs
        self._has_changes, self._is_final = has_changes, is_final
        self._made: dict[int, Any] = {}
        self._filled: set[int] = set()
        self._blocks: dict[int, Any] = {}
        self._taken: set[int] = set()  # ids of the live objects that a node has, or must not have
        self._taken_blocks: set[int] = set()
        self._order: list[int] = []
        self.inexact_because: list[str] = []

    def keep_live(self, number: int, value: Any) -> None:
        """Have a node stand for this very object."""
        self._made[number] = value
        self._filled.add(number)

    def restore(self, labels: Iterable[str]) -> dict[str, Any]:
        """The values of these variables. Assign them, and then call `start`."""
        nodes, variables = self._saved.nodes, self._saved.nodes[0].parts
        wanted = {label: variables[label] for label in labels}
        self._order = self._saved.reachable(wanted.values())
        for node, value in zip(self._live.nodes, self._live.objects):
            if node.kind == "generator":
                value.close()  # or its `finally` would run later, on the restored state
            elif node.kind == "workers":
                value._shutdown_workers()
        self._take_unchanged_data()
        self._take_weights()
        generators = self._of_kind("generator")
        for number in sorted(generators, key=lambda n: nodes[n].facts.get("name", "").count(".")):
            self._value((number,))  # an outer one makes the cells that an inner one shares
        for number in self._order:
            self._fill(number)
        return {label: self._value(value) for label, value in wanted.items()}

    def start(self, start_workers: Callable[[Any, Any, dict[str, Any]], list[str]]) -> None:
        """Do what runs the script's own code, which needs its variables."""
        for found in self._made.values():
            _prepare_class(found)
        for number in self._of_kind("generator"):
            node = self._saved.nodes[number]
            functions.advance(self._made[number], node.facts, self._parts(node))
        for number in self._of_kind("workers") if self._is_final else ():
            node = self._saved.nodes[number]
            self.inexact_because += start_workers(self._made[number], node.facts, self._parts(node))

    def _of_kind(self, *kinds: str) -> list[int]:
        return [number for number in self._order if self._saved.nodes[number].kind in kinds]

    def _partner(self, number: int) -> Any:
        return self._live.objects[self._pairs[number]] if number in self._pairs else _MISSING

    def _take(self, number: int) -> Any:
        """The live object to change in place, unless another node has it."""
        found = self._partner(number)
        if found is _MISSING or id(found) in self._taken:
            return _MISSING
        self._taken.add(id(found))
        return found

    def _take_unchanged_data(self) -> None:
        for number in self._of_kind("unchanged"):
            digest, label = self._saved.nodes[number].facts
            live = self._live.nodes[self._pairs.get(number, 0)]
            is_same = live.kind == "unchanged" and live.facts[0] == digest
            if not is_same and (other := pairing.find_data(self._live, digest)):
                self._pairs[number], is_same = other, True
            if (found := self._partner(number)) is _MISSING:
                if self._is_final:
                    raise Unrestorable(f"its set-up did not make {shown(label)} again")
                self.keep_live(number, None)  # a fold's start may be about to make it
                continue
            if not is_same:
                self._note_other_data(number)
            self.keep_live(number, found)
            if type(found) in (list, tuple, dict, set):
                self._taken.update(map(id, found.values() if type(found) is dict else found))
        for number, block in enumerate(self._saved.blocks):
            if block.is_left_out and block.holder not in self._pairs:
                self._pairs |= pairing.pair_block(self._saved, self._live, block)
            if block.holder in self._pairs and (block.is_left_out or self._has_changes):
                other = self._live.nodes[self._pairs[block.holder]].facts["block"]
                self._taken_blocks.add(other)
                self.keep_live(block.holder, self._partner(block.holder))
                if self._live.blocks[other].size == block.size:
                    self._blocks[number] = self._live.blocks[other].data
                if block.digest not in ("", str(memory.Checksum(self._live.blocks[other]))):
                    self._note_other_data(block.holder)
            elif block.is_left_out and block.holder in self._order and self._is_final:
                raise Unrestorable("its set-up did not load some of its data again")

    def _note_other_data(self, number: int) -> None:
        label = shown(self._live.places[self._pairs[number]].label)
        self.inexact_because.append(f"its set-up gave {label} other contents this time")

    def _take_weights(self) -> None:
        """Weights are copied into the memory that they have now, so a card need not hold two."""
        for number in self._of_kind("tensor"):
            node, weight = self._saved.nodes[number], self._partner(number)
            is_same_kind = type(weight) is self._value(node.parts["__class__"])
            if not (is_same_kind and node.facts["is_leaf"] and is_weight(weight)):
                continue
            if number in self._made or self._take(number) is _MISSING:
                continue
            place = node.facts["block"]
            other = self._live.nodes[self._pairs[number]].facts["block"]
            block, live = self._saved.blocks[place], self._live.blocks[other]
            is_free = place not in self._blocks and other not in self._taken_blocks
            if is_free and (block.size, block.device) == (live.size, live.device):
                self._taken_blocks.add(other)
                self._blocks[place] = memory.flat(live.data).copy_(memory.flat(block.data))
            weight.grad = None
            weight.data = self._view(node)
            self._made[number] = weight.requires_grad_(node.facts["requires_grad"])

    def _value(self, value: Any) -> Any:
        """The object that it stands for, which may still be empty."""
        if type(value) is not tuple:
            return value
        number = value[0]
        if number not in self._made:
            node = self._saved.nodes[number]
            self._made.setdefault(number, getattr(self, f"_make_{node.kind}")(number, node))
        return self._made[number]

    def _whole(self, value: Any) -> Any:
        """As `_value`, with the containers in it filled."""
        if type(value) is tuple and value[0] not in self._filled:
            node = self._saved.nodes[value[0]]
            if node.kind == "reduced" or (node.kind == "object" and node.facts[0] != "object"):
                self._fill(value[0])
                for number in node.references():
                    self._whole((number,))
        return self._value(value)

    def _key(self, value: Any) -> Any:
        """As `_value`, with all filled that its hash may depend on."""
        found = self._value(value)
        if type(value) is tuple and type(found).__hash__ not in _HASHED_BY_IDENTITY:
            for number in reversed(self._saved.reachable([value])):
                self._fill(number)
        return found

    def _parts(self, node: Node) -> dict[str, Any]:
        return {name: self._value(value) for name, value in node.parts.items()}

    def _fill(self, number: int) -> None:
        if number not in self._filled:
            self._filled.add(number)
            node, found = self._saved.nodes[number], self._value((number,))
            if (fill := getattr(self, f"_fill_{node.kind}", None)) and type(found) is not StandIn:
                fill(found, node)

    def _make_named(self, number: int, node: Node) -> Any:
        found = libraries.look_up(*node.facts)
        return self._make_kept(number, node) if found is None else found

    def _make_module(self, number: int, node: Node) -> Any:
        is_importable = node.facts in sys.modules or number not in self._pairs
        return import_module(node.facts) if is_importable else self._partner(number)

    def _make_text(self, number: int, node: Node) -> Any:
        return node.facts

    def _make_element(self, number: int, node: Node) -> Any:
        return self._value(node.parts[""])[node.facts]

    def _make_kept(self, number: int, node: Node) -> Any:
        found = self._partner(number)
        if found is _MISSING and "__wrapped__" in node.parts:
            self.inexact_because.append("a function that its loop had compiled now runs as written")
            return self._value(node.parts["__wrapped__"])
        return StandIn(str(node.facts)) if found is _MISSING else found

    _make_opaque = _make_handle = _make_kept

    def _make_class(self, number: int, node: Node) -> Any:
        if (found := self._partner(number)) is not _MISSING:
            return found
        if isinstance(found := libraries.look_up(*node.facts), type):
            return found
        if node.facts[0] == _PARAMETRIZE.__name__:  # each such module has a class of its own
            module = object.__new__(self._value(node.parts["__bases__"])[0])
            _PARAMETRIZE._inject_new_class(module)
            return type(module)
        classes = (one for one in reversed(gc.get_objects()) if issubclass(type(one), type))
        for found in classes:
            if (found.__module__, found.__qualname__) == node.facts:
                return found
        raise Unrestorable(f"its set-up did not define the class {node.facts[1]} again")

    def _fill_class(self, kind: Any, node: Node) -> None:
        for name, value in self._parts(node).items():
            if name != "__bases__" and vars(kind).get(name, _MISSING) is not value:
                setattr(kind, name, value)

    def _make_cell(self, number: int, node: Node) -> Any:
        found = self._take(number)
        return CellType() if found is _MISSING else found

    def _fill_cell(self, cell: Any, node: Node) -> None:
        if node.parts:
            cell.cell_contents = self._value(node.parts[""])

    def _cells(self, node: Node) -> Callable[[str], Any]:
        return lambda name: self._value(node.parts[name]) if name in node.parts else CellType()

    def _make_function(self, number: int, node: Node) -> Any:
        found = self._partner(number)
        if found is not _MISSING:
            code = found.__code__
            is_same = self._has_changes or functions.code_key(code, node.facts[0]) == node.facts
            cells = zip(code.co_freevars, found.__closure__ or ())
            shares = all(self._cells(node)(name) is c for name, c in cells if name in node.parts)
            if is_same and shares and self._take(number) is not _MISSING:
                return found
        return functions.make(node.facts, self._cells(node))

    def _fill_function(self, function: Any, node: Node) -> None:
        for name in functions.ATTRIBUTES:
            setattr(function, name, self._value(node.parts[name]))

    def _make_generator(self, number: int, node: Node) -> Any:
        generator = functions.make_generator(node.facts, self._cells(node))
        own = frames.variables(generator.gi_frame) if node.facts["code"] else {}
        for name in set(generator.gi_code.co_cellvars) & set(node.parts) if own else ():
            self._made[node.parts[name][0]] = own[name]
        return generator

    def _make_workers(self, number: int, node: Node) -> Any:
        if not self._is_final:
            return None
        iterator = object.__new__(WORKERS_ITERATOR)
        iterator._shutdown = True  # until it starts
        return iterator

    def _make_object(self, number: int, node: Node) -> Any:
        base: Any = BASES[node.facts[0]]
        kind = self._value(node.parts["__class__"]) if "__class__" in node.parts else base
        if node.facts[0] in _IMMUTABLE:
            return base.__new__(kind, map(self._value if base is tuple else self._key, node.items))
        found = self._take(number)
        if found is _MISSING:
            return base.__new__(kind)
        if self._has_changes and node.facts != self._live.nodes[self._pairs[number]].facts:
            label = shown(self._live.places[self._pairs[number]].label)
            raise Unrestorable(f"the weights of {label} have other shapes now")
        return found

    def _fill_object(self, found: Any, node: Node) -> None:
        base: Any = BASES[node.facts[0]]
        slots = slots_of(self._value(node.parts.get("__class__")) or base)
        for name, value in node.parts.items():
            if name == "__dict__" and attributes_of(found) is not self._value(value):
                object.__setattr__(found, name, self._value(value))
            elif name in slots:
                slots[name].__set__(found, self._value(value))
        if base is list:
            list.__setitem__(found, slice(None), list(map(self._value, node.items)))
        elif base is set:
            set.__init__(found, list(map(self._key, node.items)))
        elif issubclass(base, dict):
            entries = list(zip(map(self._key, node.keys), map(self._value, node.items)))
            if handles := self._saved.handles_in(node):  # as they are now, or left out
                entries = [(k, v) for k, v in entries if k not in handles]
                entries += [(k, v) for k, v in base.items(found) if k in handles]
            if not (self._has_changes and all(type(key) is str for key in found)):
                base.clear(found)
            for key, item in entries:
                base.__setitem__(found, key, item)

    def _make_partial(self, number: int, node: Node) -> Any:
        if node.facts == libraries.PROGRESS_BAR:
            found, parts = self._take(number), self._parts(node)
            if found is not _MISSING and not found.disable:
                return found
            named = {name: parts.get(name) for name in ("total", "desc", "disable", "leave")}
            return parts["__class__"](initial=parts["n"], **named)
        if (found := self._take(number)) is not _MISSING:
            return found
        if self._is_final:
            raise Unrestorable(f"its set-up did not make its {node.facts.split('.')[-1]} again")
        self._filled.add(number)  # the set-up that is still to run will wrap the model again
        return self._value(self._saved.nodes[node.parts["_modules"][0]].items[0])

    def _fill_partial(self, found: Any, node: Node) -> None:
        if self._value(node.parts["__class__"]) is type(found):
            vars(found).update({k: v for k, v in self._parts(node).items() if k != "__class__"})

    def _make_reduced(self, number: int, node: Node) -> Any:
        call, arguments = self._whole(node.parts["call"]), self._whole(node.parts["arguments"])
        with _iterating_as_they_are(arguments):
            return call(*arguments)

    def _fill_reduced(self, found: Any, node: Node) -> None:
        """As pickle does it."""
        for key, item in zip(node.keys, node.items):
            found[self._key(key)] = self._value(item)
        if node.items and not node.keys:
            found.extend(map(self._value, node.items))
        if (state := self._whole(node.parts["state"])) is None:
            return
        if hasattr(type(found), "__setstate__"):
            found.__setstate__(state)
            return
        for attributes in state if type(state) is tuple else [state]:
            for name, value in (attributes or {}).items():
                object.__setattr__(found, name, value)

    def _block(self, node: Node) -> Any:
        number = node.facts["block"]
        if number not in self._blocks and not self._saved.blocks[number].is_left_out:
            self._blocks[number] = memory.copy_of(self._saved.blocks[number])
        return self._blocks.get(number)

    def _view(self, node: Node) -> Any:
        return memory.tensor_view(self._block(node), node.facts["offset"], *node.facts["view"])

    def _make_tensor(self, number: int, node: Node) -> Any:
        if self._block(node) is None:
            return self._make_kept(number, node._replace(facts="a part of data that has changed"))
        kind = self._value(node.parts["__class__"])
        tensor = torch.Tensor._make_subclass(kind, self._view(node), node.facts["requires_grad"])
        if not node.facts["is_leaf"]:
            tensor.register_hook(_note_lost_gradient)
            with torch.enable_grad():
                return _Computed.apply(tensor)
        return tensor

    def _fill_tensor(self, tensor: Any, node: Node) -> None:
        parts = self._parts(node)
        del parts["__class__"]
        for name in TENSOR_FIELDS:
            if (value := parts.pop(name)) is not None and getattr(tensor, name) is not value:
                setattr(tensor, name, value)
        vars(tensor).update(parts)

    def _make_irregular(self, number: int, node: Node) -> Any:
        return torch.load(io.BytesIO(node.facts), weights_only=False)

    def _make_array(self, number: int, node: Node) -> Any:
        if self._block(node) is None:
            return self._make_kept(number, node._replace(facts="a part of data that has changed"))
        dtype, facts = self._whole(node.parts["dtype"]), node.facts
        array = memory.array_view(self._block(node), facts["offset"], dtype, *facts["view"])
        array.flags.writeable = facts["is_writeable"]
        return array

    def _make_mapped(self, number: int, node: Node) -> Any:
        if number in self._pairs:
            is_same = self._live.nodes[self._pairs[number]].facts == node.facts
            if is_same or self._has_changes:
                return self._partner(number)
        numpy, (path, mode, offset, size) = import_module("numpy"), node.facts["file"]
        whole = numpy.memmap(path, "uint8", mode, offset, size)
        dtype, (shape, strides) = self._whole(node.parts["dtype"]), node.facts["view"]
        return numpy.ndarray(shape, dtype, whole, node.facts["offset"], strides)

    def _make_file(self, number: int, node: Node) -> Any:
        """A file that was being written goes on from its end."""
        facts, file = node.facts, self._partner(number)
        other = {} if file is _MISSING else self._live.nodes[self._pairs[number]].facts
        is_path_gone = not os.path.exists(facts["path"]) and other.get("is_closed") is False
        if not is_path_gone and any(other.get(k) != facts[k] for k in ("path", "is_closed")):
            mode = facts["mode"].replace("w", "a").replace("x", "a")
            file = open(facts["path"], mode, encoding=facts["encoding"])  # noqa: SIM115
        if facts["is_closed"]:
            file.close()
        elif "position" in facts:
            file.seek(facts["position"])
        return file


_HASHED_BY_IDENTITY = (object.__hash__, torch.Tensor.__hash__)


def _prepare_class(value: Any) -> None:
    """Change its class as torch did when it first made the object."""
    kind = type(value)
    if issubclass(kind, torch.optim.Optimizer) and "_optimizer_step_pre_hooks" in vars(value):
        value._patch_step_function()  # or no step hook would run
    elif kind.__module__ == _PARAMETRIZE.__name__ and _PARAMETRIZE.is_parametrized(value):
        for name in set(value.parametrizations) - set(vars(kind)):
            _PARAMETRIZE._inject_property(value, name)


@contextmanager
def _iterating_as_they_are(arguments: tuple[Any, ...]) -> Iterator[None]:
    """`enumerate(it)` calls `it.__iter__`, which in a class of the script's may begin again."""
    kinds = {type(one) for one in arguments if hasattr(type(one), "__next__")}
    bases: set[Any] = {base for kind in kinds for base in kind.__mro__}
    real = {b: vars(b)["__iter__"] for b in bases if hasattr(vars(b).get("__iter__"), "__code__")}
    try:
        for base in real:
            base.__iter__ = lambda self: self
        yield
    finally:
        for base, method in real.items():
            base.__iter__ = method


class _Computed(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor the result of a computation again, though of none that leads to weights."""

    @staticmethod
    def forward(_: Any, tensor: Any) -> Any:
        return tensor.data

    @staticmethod
    def backward(_: Any, gradient: Any) -> Any:
        return gradient


def _note_lost_gradient(_: Any) -> None:
    resume.note_inexact("a gradient was due through a tensor that was computed before the stop")
