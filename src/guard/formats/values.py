"""Read a checkpoint's tensors and plain values by name, so that two can be compared."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from guard.formats.base import (
    MAX_NESTING,
    MAX_PICKLE_OPCODES,
    UNREADABLE,
    ByteRange,
    SavedObject,
    Tensor,
    Unchecked,
)
from guard.formats.pickle import Global, Instance, Persistent
from guard.formats.registry import HEAD_BYTES, JSON, PICKLE, detect_format

_ARRAY_MAKERS = ("_reconstruct", "_frombuffer")  # numpy's


class ArrayDigest(str):
    """A digest of numbers inside a pickle: a numpy array, or a quantized tensor's scale."""


class FileValues(Struct):
    """A file's tensors and its other values, each by dotted name."""

    tensors: dict[str, Tensor] = {}
    values: dict[str, object] = {}

    def add(self, saved: SavedObject, prefix: str) -> None:
        for tensor in saved.tensors:
            name = _unique_name(_joined(prefix, tensor.name) or "tensor", self.tensors)
            self.tensors[name] = replace(tensor, name=name)
        for name, value in _leaves(prefix, saved.root, (), itertools.count()):
            self.values[_unique_name(name or "value", self.values)] = value


def read_values(file: BinaryIO, labels: Mapping[int, str]) -> FileValues:
    """Every tensor and plain value in a file, by name. Raises Torn or Unchecked.

    `labels` names the zip archives of a .distcp file by their offsets.
    """
    source = ByteRange(file)
    head = source.head(HEAD_BYTES)
    # There is no suffix to go by, so the formats that need one are tried last.
    format = detect_format(head) or (PICKLE if PICKLE.has_magic(head) else JSON)
    if format.load is None:
        raise Unchecked(UNREADABLE)
    saved = format.load(source)
    if format.name == "zip" and len(labels) == len(saved):
        prefixes = [labels[offset] for offset in sorted(labels)]
    else:
        prefixes = [str(number) if len(saved) > 1 else "" for number in range(len(saved))]
    found = FileValues()
    for each, prefix in zip(saved, prefixes, strict=True):
        found.add(each, prefix)
    return found


def _leaves(
    name: str, value: object, ancestors: tuple[int, ...], visits: Iterator[int]
) -> Iterator[tuple[str, object]]:
    """The plain values under `value`, with their dotted names. Tensors are left out."""
    # A shared object is entered at each reference, so a tiny pickle can have countless leaves.
    if next(visits) > 2 * MAX_PICKLE_OPCODES:
        raise Unchecked(f"it is over the limit of {2 * MAX_PICKLE_OPCODES:,} values")
    if id(value) in ancestors:
        return
    if len(ancestors) > 2 * MAX_NESTING:
        raise Unchecked(f"it is nested past the limit of {MAX_NESTING} objects")
    ancestors = (*ancestors, id(value))
    match value:
        case Instance(Global(name=maker), args, state) if maker in _ARRAY_MAKERS:
            yield name, _digest((args, state), ancestors, visits)
        case Instance(Global(name="_rebuild_qtensor"), (_, _, _, _, quantizer, *_)):
            yield _joined(name, "quantizer"), _digest(quantizer, ancestors, visits)
        case Instance(Global(module, maker)) if module[:5] == "torch" and maker[:8] == "_rebuild":
            pass  # a tensor
        case Instance(Global(name="set" | "frozenset"), (list(items),)):
            # The order of a set of strings changes from one process to the next.
            yield name, sorted(repr(leaf) for _, leaf in _leaves("", items, ancestors, visits))
        case Instance(_, args, state, items):
            for part in (args[0] if isinstance(args, tuple) and len(args) == 1 else args, items):
                yield from _leaves(name, part, ancestors, visits)
            if state is not None:
                yield from _leaves(name, state, ancestors, visits)
        case dict() | list() | tuple():
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            for index, (key, child) in enumerate(entries):
                if key != "_metadata":  # the versions of a state dict's modules
                    label = key if isinstance(key, str | int) else index
                    yield from _leaves(_joined(name, str(label)), child, ancestors, visits)
        case Global(module, attribute):
            yield name, f"{module}.{attribute}"
        case _ if not isinstance(value, Persistent):
            yield name, value


def _digest(value: object, ancestors: tuple[int, ...], visits: Iterator[int]) -> ArrayDigest:
    digest = hashlib.sha256()
    for _, leaf in _leaves("", value, ancestors, visits):
        digest.update(ascii(leaf).encode() + b"\0")
    return ArrayDigest(digest.hexdigest())


def _joined(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))


def _unique_name(name: str, taken: Mapping[str, object]) -> str:
    return f"{name}#{len(taken)}" if name in taken else name
