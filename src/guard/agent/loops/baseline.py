"""What the script held at its first step, which shows later what training has not changed.

Large data that is unchanged is left out of a snapshot, since the set-up will load it again. A
setting that is unchanged gives way to a new value, if the resume has other arguments or code.
"""

from __future__ import annotations

import hashlib
import pickle
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import SimpleNamespace
from typing import Any

from . import libraries, memory, process_settings
from .capture import LARGE_BYTES, LARGE_ITEMS, UNREAD, is_table
from .graph import Graph, Place
from .memory import torch

_MAX_SETTING_DEPTH = 3
_SAMPLED_ROWS = 32


@dataclass
class Baseline:
    set_up_variables: set[str]
    assigned: set[str]
    data: dict[str, tuple[int, Any]] = field(default_factory=dict)  # by label: sizes and digest
    settings: dict[str, str] = field(default_factory=dict)
    # Of this attempt, and never saved: it has the whole environment.
    process: dict[str, Any] = field(default_factory=process_settings.current)

    def as_json(self) -> dict[str, Any]:
        return {
            "set_up_variables": sorted(self.set_up_variables),
            "assigned": sorted(self.assigned),
            "data": {label: (sizes, str(digest)) for label, (sizes, digest) in self.data.items()},
            "settings": self.settings,
        }

    def note_container(self, place: Place, value: Any) -> str | None:
        """As `Rules.leave_out`, at the first step."""
        if place.is_from_set_up and (digest := fingerprint(value)):
            self.data[place.label] = place.sizes, digest
        return UNREAD

    def note(self, graph: Graph) -> None:
        for number, block in _data_arrays(graph):
            place = graph.places[number]
            self.data[place.label] = place.sizes, memory.Checksum(block)
        self.settings = {label: text for _, _, label, text in self._settings(graph)}

    def if_unchanged(self, place: Place, value: Any) -> str | None:
        """As `Rules.leave_out`, in a snapshot."""
        sizes, digest = self.data.get(place.label, (None, None))
        return digest if sizes == place.sizes and fingerprint(value) == digest else None

    def if_known(self, place: Place, value: Any) -> str | None:
        """As `Rules.leave_out`, for what the set-up has made again."""
        return fingerprint(value) if place.label in self.data else None

    def mark_unchanged_blocks(self, graph: Graph) -> None:
        for number, block in _data_arrays(graph):
            place = graph.places[number]
            sizes, digest = self.data.get(place.label, (None, None))
            if sizes == place.sizes and str(memory.Checksum(block)) == str(digest):
                block.holder, block.digest = number, str(digest)
                block.is_left_out = block.size >= LARGE_BYTES

    def unchanged_settings(self, graph: Graph) -> list[tuple[int, Any]]:
        """Each as a node and the key of one of its fields."""
        found = self._settings(graph)
        return [(n, key) for n, key, label, text in found if self.settings.get(label) == text]

    def _settings(self, graph: Graph) -> Iterator[tuple[int, Any, str, str]]:
        for number, (node, place) in enumerate(zip(graph.nodes, graph.places)):
            is_dict = bool(node.keys) and not place.owner
            for key, value in node.fields().items() if len(node.keys) < LARGE_ITEMS else ():
                name = str(key).rpartition(":")[2] or place.label.rpartition(":")[2]
                is_set_once = is_dict or not (name in self.assigned or name == "training")
                if is_set_once and node.kind != "reduced" and (text := as_setting(graph, value)):
                    yield number, key, f"{place.label} {key}", _digest(text)


def as_setting(graph: Graph, value: Any, depth: int = 0) -> str | None:
    """As text, if it is a value such as a number, a path, a function's name or a list of those."""
    if type(value) is not tuple:
        return repr(value)
    node = graph.nodes[value[0]]
    if node.kind == "named" or (depth and node.kind == "class"):
        return str(node.facts[1])
    is_list = node.kind == "object" and node.facts[0] in ("list", "tuple") and not node.parts
    is_value = node.kind == "reduced" and node.parts["state"] is None
    if depth == _MAX_SETTING_DEPTH or not (is_list or is_value) or len(node.items) >= LARGE_ITEMS:
        return None
    inner = [as_setting(graph, v, depth + 1) for v in (*node.parts.values(), *node.items)]
    return None if None in inner else repr(inner)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _data_arrays(graph: Graph) -> Iterator[tuple[int, memory.Block]]:
    """For each block of the set-up's that holds no weights, the first node that spans it."""
    arrays = [
        (n, one.facts) for n, one in enumerate(graph.nodes) if one.kind in ("tensor", "array")
    ]
    seen = {facts["block"] for n, facts in arrays if is_weight(graph.objects[n])}
    for _, number, block in sorted((graph.places[n].label, n, f["block"]) for n, f in arrays):
        span = memory.span_of(graph.objects[number])
        is_whole = span.end - span.start == graph.blocks[block].size
        if graph.places[number].is_from_set_up and is_whole and block not in seen:
            seen.add(block)
            yield number, graph.blocks[block]


def is_weight(value: Any) -> bool:
    kind = type(value)
    is_trained = issubclass(kind, torch.Tensor) and value.requires_grad and value.is_leaf
    return is_trained or issubclass(kind, torch.nn.Parameter)


def fingerprint(value: Any) -> str | None:
    """A digest of a container's contents, or None if it holds more than data."""
    digest = hashlib.sha256()
    pickler = _DataPickler(SimpleNamespace(write=digest.update), 4)
    try:
        items = _items_of(value)
        while some := list(islice(items, LARGE_ITEMS)):  # pickle remembers all that it has seen
            pickler.dump(some)
            pickler.clear_memo()
    except Exception:
        return None
    return digest.hexdigest()[:16]


def _items_of(value: Any) -> Iterator[Any]:
    if is_table(value) and value.nbytes < memory.SAMPLED_FROM_BYTES:
        return (zlib.crc32(batch.serialize()) for batch in value.to_batches())
    if is_table(value):
        rows = range(0, len(value), len(value) // _SAMPLED_ROWS + 1)
        return iter([len(value), *(value.slice(row, 1).to_pylist() for row in rows)])
    if type(value) in (str, bytes):
        return iter([value])
    return iter(value.items() if type(value) is dict else value)


class _DataPickler(pickle.Pickler):
    """It loads no lazy image, and reads memory once however many views of it there are."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._checksums: dict[tuple[int, int], str] = {}

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if libraries.entry_for(kind, ("PIL.ImageFile.ImageFile",)) and value.filename:
            return tuple, ([value.filename, value.size],)
        is_tensor = issubclass(kind, torch.Tensor)
        if is_tensor and (is_weight(value) or value.device.type != "cpu"):
            raise TypeError
        if not (is_tensor or (kind.__name__ in ("ndarray", "memmap") and value.base is not None)):
            return NotImplemented
        span, view = memory.span_of(value), [str(value.dtype), *value.shape]
        if span.end - span.start < LARGE_BYTES or getattr(value.dtype, "hasobject", False):
            return (tuple, ([*view, memory.bytes_of(value)],)) if is_tensor else NotImplemented
        if span[1:3] not in self._checksums:
            self._checksums[span[1:3]] = str(memory.Checksum(memory.block_over([span])))
        view += [
            memory.address_of(value) - span.start,
            value.stride() if is_tensor else value.strides,
        ]
        return tuple, ([*view, self._checksums[span[1:3]]],)
