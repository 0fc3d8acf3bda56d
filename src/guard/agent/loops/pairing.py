"""Walking a saved graph and a live one side by side: which nodes correspond, and do they agree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import memory
from .baseline import fingerprint
from .capture import is_large
from .graph import Graph, Node
from .memory import torch

_NOT_COMPARED = ("named", "opaque", "file", "handle")


def pair(saved: Graph, live: Graph) -> dict[int, int]:
    """For each saved node, the live one that the same variables, keys and attributes lead to."""
    found: dict[int, int] = {}
    order, seen = [(0, 0)], {(0, 0)}
    for number, other in order:
        # A variable such as `p` may have meant another weight. Its model or optimizer lies deeper.
        if number not in found or saved.nodes[number].kind == "tensor":
            found[number] = other
        for one, two in _beside(saved.nodes[number], live.nodes[other]):
            if type(one) is type(two) is tuple and (both := (one[0], two[0])) not in seen:
                seen.add(both)
                if _are_alike(saved.nodes[one[0]], live.nodes[two[0]]):
                    order.append(both)
    return found


def _beside(one: Node, other: Node) -> Iterator[tuple[Any, Any]]:
    fields = other.fields()
    yield from ((value, fields[key]) for key, value in one.fields().items() if key in fields)
    if not one.keys:
        yield from zip(one.items, other.items)
    for key, item, other_key, other_item in zip(one.keys, one.items, other.keys, other.items):
        if type(key) is tuple:
            yield from ((key, other_key), (item, other_item))


def _are_alike(one: Node, other: Node) -> bool:
    if one.kind == "unchanged" or other.kind == "unchanged":
        return one.kind == "unchanged"  # data that is now short is still the same variable's
    if one.kind != other.kind:
        return (one.kind, other.kind) == ("opaque", "kept")  # such as a cache that is still empty
    if one.kind in ("object", "function"):
        return bool(one.facts[:2] == other.facts[:2])
    return (
        one.kind not in ("class", "partial", "kept", "opaque", "handle") or one.facts == other.facts
    )


def find_data(live: Graph, digest: str) -> int | None:
    """The node with these contents. The path that led to it may exist only while a loop runs."""
    large = ((number, value) for number, value in enumerate(live.objects) if is_large(value))
    return next((number for number, value in large if fingerprint(value) == digest), None)


def pair_block(saved: Graph, live: Graph, block: memory.Block) -> dict[int, int]:
    """The same for the tensor or array that holds a saved block, as an entry for the pairs."""
    assert block.holder is not None
    holder = saved.nodes[block.holder]
    for number, node in enumerate(live.nodes):
        is_alike = node.kind == holder.kind and node.facts["view"] == holder.facts["view"]
        if is_alike and str(memory.Checksum(live.blocks[node.facts["block"]])) == block.digest:
            return {block.holder: number}
    return {}


def first_difference(saved: Graph, live: Graph) -> str | None:
    """The label of something in `live` that is not as it was saved, or None."""
    partners, blocks = {0: 0}, {}
    order = [0]
    for number in order:
        one, other = saved.nodes[number], live.nodes[partners[number]]
        label = live.places[partners[number]].label
        is_stand_in = one.kind in ("kept", "opaque") and other.kind == "kept"
        if one.kind in _NOT_COMPARED or (is_stand_in and not other.parts):
            continue
        if handles := saved.handles_in(one):
            one, other = _without(one, handles), _without(other, handles)
        if _summary(one) != _summary(other):
            return label
        if one.kind in ("tensor", "array") and (block := one.facts["block"]) not in blocks:
            blocks[block] = other.facts["block"]
            if not _hold_the_same(saved.blocks[block], live.blocks[blocks[block]]):
                return label
        is_set = one.kind == "object" and one.facts[0] in ("set", "frozenset")  # of no fixed order
        values = [(v, other.parts.get(name, ()), name) for name, v in one.parts.items()]
        if not is_set and (any(one.references()) or one[3:] != other[3:]):
            values += [(*two, "") for two in zip(one.keys + one.items, other.keys + other.items)]
        for value, other_value, name in values:
            if type(value) is not tuple or type(other_value) is not tuple or not other_value:
                if repr(value) != repr(other_value):
                    return label or name
            elif value[0] not in partners:
                partners[value[0]] = other_value[0]
                order.append(value[0])
            elif partners[value[0]] != other_value[0] and _has_identity(saved.nodes[value[0]]):
                return label or name
    return None


def _without(node: Node, keys: set[str]) -> Node:
    entries = [entry for entry in zip(node.keys, node.items) if entry[0] not in keys]
    return node._replace(keys=[key for key, _ in entries], items=[item for _, item in entries])


def _has_identity(node: Node) -> bool:
    return node.kind == "tensor" or (node.kind == "object" and node.facts[0] != "tuple")


def _summary(node: Node) -> tuple[Any, ...]:
    facts = node.facts
    if node.kind in ("tensor", "array"):
        facts = {name: value for name, value in facts.items() if name != "block"}
    elif node.kind == "unchanged":
        facts = facts[0]
    elif node.kind in ("workers", "irregular"):
        facts = None  # each worker checks its own state; `torch.save` names storages by address
    return node.kind, facts, len(node.items)


def _hold_the_same(saved: memory.Block, live: memory.Block) -> bool:
    if saved.is_left_out:
        return str(memory.Checksum(live)) == saved.digest
    return bool(torch.equal(memory.flat(saved.data), memory.flat(live.data).cpu()))
