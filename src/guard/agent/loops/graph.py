"""A script's state as plain data: a node for each object that its variables can reach.

In a node, a number, short text or None stands as itself. Any other value is `(n,)`: node n.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from . import memory

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))


class Node(NamedTuple):
    """describe.py says what each kind's fields hold. Node 0 has the variables as its parts."""

    kind: str
    facts: Any
    parts: dict[str, Any]  # the values that it holds by name
    keys: list[Any]  # of a mapping, one for each of `items`
    items: list[Any]

    def references(self) -> Iterator[int]:
        values = chain(self.parts.values(), self.keys, self.items)
        return (value[0] for value in values if type(value) is tuple)

    def fields(self) -> dict[Any, Any]:
        """Its parts, and what it holds under a key that is a number or text."""
        return {k: v for k, v in zip(self.keys, self.items) if type(k) is not tuple} | self.parts

    def set_field(self, key: Any, value: Any) -> None:
        if key in self.parts:
            self.parts[key] = value
        else:
            self.items[self.keys.index(key)] = value


class Place(NamedTuple):
    """Where an object was first found."""

    label: str  # such as `__main__:loader.dataset`
    is_from_set_up: bool  # as far as the code shows, nothing on the way is assigned in training
    sizes: int  # a hash of the lengths of the containers on the way
    owner: type | None  # if it is an object's `__dict__`, that object's class


def shown(label: str) -> str:
    return f"`{label.partition(':')[2]}`"


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.blocks: list[memory.Block] = []  # the memory of its tensors and arrays
        # Only in a graph that was captured in this process:
        self.objects: list[Any] = []
        self.places: list[Place] = []

    def reachable(self, values: Iterable[Any]) -> list[int]:
        """The nodes that these values lead to, nearest first."""
        order = list(dict.fromkeys(value[0] for value in values if type(value) is tuple))
        seen = set(order)
        for number in order:
            new = [n for n in dict.fromkeys(self.nodes[number].references()) if n not in seen]
            seen.update(new)
            order += new
        return order

    def handles_in(self, node: Node) -> set[str]:
        """The names under which a mapping, such as an object's attributes, holds a handle."""
        named = ((k, v) for k, v in zip(node.keys, node.items) if type(k) is str)
        return {k for k, v in named if type(v) is tuple and self.nodes[v[0]].kind == "handle"}

    def as_tensors(self) -> dict[str, Any]:
        """For `torch.save`, in a form that `torch.load(weights_only=True)` accepts."""
        plain = list(map(tuple, self.nodes)), [block.facts() for block in self.blocks]
        return {
            "graph": memory.tensor_of(pickle.dumps(plain, 4)),
            "blocks": [None if block.is_left_out else block.data for block in self.blocks],
        }

    @classmethod
    def from_tensors(cls, saved: dict[str, Any]) -> Graph:
        graph = cls()
        nodes, blocks = pickle.loads(memory.bytes_of(saved["graph"]))
        graph.nodes = [Node(*node) for node in nodes]
        graph.blocks = [memory.Block(data, **one) for data, one in zip(saved["blocks"], blocks)]
        return graph
