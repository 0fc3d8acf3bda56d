"""Following a script's variables to every object that they can reach, to make a graph."""

from __future__ import annotations

import dis
import warnings
from collections import deque
from collections.abc import Callable, Container
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from . import libraries, memory
from .describe import describe, node
from .graph import ATOMS, Graph, Node, Place
from .memory import torch

LARGE_BYTES, LARGE_ITEMS = 1 << 20, 1024
UNREAD = "unread"  # in place of the digest of data that was not looked at

_MANY_ITEMS, _MAX_DEPTH = 16, 4
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")


class Rules(NamedTuple):
    set_up_variables: Container[str]  # by label
    assigned: Container[str]  # the attributes that training assigns
    # Given a large container or text, a digest to hold in its place, or None to go into it.
    leave_out: Callable[[Place, Any], str | None]
    # Given the iterator of a loader with workers, its facts and parts.
    workers: Callable[[Any], tuple[Any, dict[str, Any]]]


def capture(variables: dict[str, Any], rules: Rules) -> Graph:
    """`variables` are by label. Raises Unsavable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's filters may turn a deprecation into an error
        return _Capture(rules).run(variables)


class _Capture:
    """What the set-up made is visited first, so that its label is the same at every step."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._graph = rules, Graph()
        self._global_owners = libraries.global_owners()
        self._numbers: dict[int, int] = {}  # by id
        self._visited: dict[int, tuple[Node, Place]] = {}
        self._from_set_up: deque[tuple[int, Place]] = deque()
        self._others: deque[tuple[int, Place]] = deque()

    def run(self, variables: dict[str, Any]) -> Graph:
        graph, is_from_set_up = self._graph, self._rules.set_up_variables.__contains__
        graph.objects.append(None)
        parts = {
            label: self._refer(value, Place(label, is_from_set_up(label), 0, None))
            for label, value in variables.items()
        }
        self._visited[0] = node("variables", None, parts), Place("", False, 0, None)
        while queue := self._from_set_up or self._others:
            number, place = queue.popleft()
            if number not in self._visited:
                self._visited[number] = self._visit(graph.objects[number], place), place
        for number, (one, _) in list(self._visited.items()):
            if one.kind == "unchanged" and one.facts[0] != UNREAD:
                self._note_elements(number)
        for number in range(len(graph.objects)):
            graph.nodes.append(self._visited[number][0])
            graph.places.append(self._visited[number][1])

        numbers = (n for n, one in enumerate(graph.nodes) if one.kind in ("tensor", "array"))
        graph.blocks, places = memory.find_blocks({n: graph.objects[n] for n in numbers})
        for number, (block, offset) in places.items():
            graph.nodes[number].facts.update(block=block, offset=offset)
        return graph

    def _note_elements(self, number: int) -> None:
        """What is in unchanged data, and is referred to elsewhere too, must stay one object."""
        data = self._graph.objects[number]
        if type(data) not in (list, tuple, dict):
            return
        for key, item in data.items() if type(data) is dict else enumerate(data):
            if (other := self._numbers.get(id(item))) and type(key) in ATOMS:
                one, place = self._visited[other]
                if one.kind == "object" and one.facts[0] != "tuple":
                    self._visited[other] = node("element", key, {"": (number,)}), place

    def _refer(self, value: Any, place: Place) -> Any:
        if type(value) in ATOMS and not is_large(value):
            return value
        objects = self._graph.objects
        number = self._numbers.setdefault(id(value), len(objects))
        if number == len(objects):
            objects.append(value)
        if number not in self._visited:
            (self._from_set_up if place.is_from_set_up else self._others).append((number, place))
        return (number,)

    def _visit(self, value: Any, place: Place) -> Node:
        is_global = id(value) in self._global_owners
        if is_large(value) and not is_global and (digest := self._rules.leave_out(place, value)):
            return node("unchanged", (digest, place.label))
        found = describe(value, self._global_owners)
        if found.kind == "workers":
            found = node("workers", *self._rules.workers(value))
        if not (found.parts or found.items):
            return found

        kind = type(value)
        is_trained = issubclass(kind, (torch.nn.Module, torch.optim.Optimizer, torch.Tensor))
        is_data = place.is_from_set_up and not (is_trained or hasattr(kind, "__next__"))
        sizes = place.sizes if place.owner else hash((place.sizes, len(found.items)))

        def part(name: str, item: Any, owner: type | None) -> Any:
            if type(item) in ATOMS and not is_large(item):
                return item
            if name in ("__dict__", ""):
                return self._refer(item, Place(place.label, is_data, sizes, kind if name else None))
            is_set_once = is_data and not self._is_assigned(owner, name)
            return self._refer(item, Place(f"{place.label}.{name}", is_set_once, sizes, None))

        def entry(key: Any, item: Any) -> Any:
            if place.owner:
                return part(str(key), item, place.owner)
            label = f"{place.label}[{repr(key) if type(key) in ATOMS else '…'}]"
            return self._refer(item, Place(label, is_data, sizes, None))

        parts = {name: part(name, item, kind) for name, item in found.parts.items()}
        keys, items = found.keys, found.items
        if not ATOMS.issuperset(map(type, keys)):
            keys = [self._refer(key, Place(f"{place.label}[…]", False, 0, None)) for key in keys]
        if place.owner or not ATOMS.issuperset(map(type, items)):
            items = list(map(entry, found.keys or range(len(items)), items))
        return Node(found.kind, found.facts, parts, keys, items)

    def _is_assigned(self, owner: type | None, name: str) -> bool:
        return name in self._rules.assigned or _has_method_that_assigns(owner, name)


def is_large(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) >= LARGE_BYTES
    if type(value) in (list, tuple, dict, set):
        return len(value) >= LARGE_ITEMS or (len(value) >= _MANY_ITEMS and _is_wide(value))
    return type(value) not in ATOMS and is_table(value)


def _is_wide(container: Any) -> bool:
    """Whether it holds a large number of items in all, to judge by its first at each depth."""
    count = 1
    for _ in range(_MAX_DEPTH):
        if type(container) not in (list, tuple, dict) or not container:
            break
        count *= len(container)
        container = next(iter(container.values() if type(container) is dict else container))
    return count >= 8 * LARGE_ITEMS


def is_table(value: Any) -> bool:
    kind: type = type(value)
    return libraries.entry_for(kind, libraries.TABLES) is not None


@cache
def _has_method_that_assigns(kind: type, name: str) -> bool:
    """Apart from its constructor, and the methods that this calls to load data."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (member.fget if type(member) is property else member for member in members)
    codes = [function.__code__ for function in functions if type(function) is FunctionType]
    called = {word for code in codes if code.co_name in _CONSTRUCTORS for word in code.co_names}
    loaders = [word for word in called if word.startswith("_") or "load" in word]
    return any(
        (instruction.opname, instruction.argval) == ("STORE_ATTR", name)
        for code in codes
        if name in code.co_names and code.co_name not in (*_CONSTRUCTORS, *loaders)
        for instruction in dis.get_instructions(code)
    )
