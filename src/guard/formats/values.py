"""All that a checkpoint holds, by name: its tensors, and the plain values beside them."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import BinaryIO

from guard.formats.base import MAX_NESTING, MAX_PICKLE_OPCODES, ByteRange, Tensor, Unchecked
from guard.formats.pickle import Global, Instance, Persistent, read_pickle
from guard.formats.safetensors import looks_like_safetensors, read_safetensors
from guard.formats.torch_save import (
    LEGACY_MAGIC,
    find_pickle,
    is_torch_archive,
    read_archive,
    read_legacy,
)
from guard.formats.zip import MAGIC, Member, read_archives

_ARRAY_MAKERS = ("_reconstruct", "_frombuffer")  # numpy's


class ArrayDigest(str):
    """A digest of numbers inside a pickle: a numpy array, or a quantized tensor's scale."""


@dataclass
class FileValues:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)

    def add(self, tensors: Iterable[Tensor], root: object, prefix: str = "") -> None:
        for tensor in tensors:
            name = _unused(_joined(prefix, tensor.name) or "tensor", self.tensors)
            self.tensors[name] = replace(tensor, name=name)
        for name, value in _leaves(prefix, root, (), itertools.count()):
            self.values[_unused(name or "value", self.values)] = value


def read_values(file: BinaryIO, labels: Mapping[int, str]) -> FileValues:
    """Of a torch, safetensors, .distcp, pickle or JSON file. Raises Torn or Unchecked.

    `labels` names the archives of a .distcp file by their offsets.
    """
    window, found = ByteRange(file), FileValues()
    head = window.head(32)
    if head.startswith(MAGIC):
        _add_archives(found, read_archives(window), labels)
    elif LEGACY_MAGIC in head:
        tensors = read_legacy(window).tensors
        for _ in ("magic", "protocol", "system"):
            window = ByteRange(file, window.start + read_pickle(window).size_bytes)
        found.add(tensors, read_pickle(window, digests=True).root)
    elif looks_like_safetensors(head):
        tensors = read_safetensors(window).tensors
        header = json.loads(window.read(8, int.from_bytes(head[:8], "little")))
        found.add(tensors, header.get("__metadata__") or {})
    elif b"\x80\x02" <= head[:2] <= b"\x80\x05":
        pickle = read_pickle(window, digests=True)
        if pickle.size_bytes < window.size_bytes:
            raise Unchecked("more follows its first pickle")
        found.add([], pickle.root)
    else:
        try:
            found.add([], json.loads(window.read(0, window.size_bytes)))
        except (ValueError, RecursionError, Unchecked):
            raise Unchecked("guard cannot read its format") from None
    return found


def _add_archives(
    found: FileValues, archives: list[list[Member]], labels: Mapping[int, str]
) -> None:
    offsets = sorted(labels)
    for number, members in enumerate(archives):
        if not is_torch_archive(members):
            raise Unchecked("guard cannot read its format")
        tensors, main = read_archive(members).tensors, find_pickle(members)
        assert main, "read_archive has found it"
        if len(offsets) == len(archives):
            prefix = labels[offsets[number]]
        else:
            prefix = str(number) if len(archives) > 1 else ""
        root = read_pickle(main.data, digests=True).root
        found.add([*tensors, *_unnamed(members, tensors)], root, prefix)


def _unnamed(members: list[Member], tensors: list[Tensor]) -> Iterator[Tensor]:
    """Storages that no named tensor views, such as the scales of one quantized by channel."""
    named = {tensor.offset for tensor in tensors}
    for member in members:
        name, data = member.name.partition("/")[2], member.data
        if name.startswith(("data/", "constants/")) and data.start not in named:
            yield Tensor(name, "uint8", (data.size_bytes,), (1,), 0, data.start, data.size_bytes)


def _leaves(
    name: str, value: object, above: tuple[int, ...], visits: Iterator[int]
) -> Iterator[tuple[str, object]]:
    # Shared parts are entered each time, so a tiny pickle can have any number of them.
    if next(visits) > 2 * MAX_PICKLE_OPCODES:
        raise Unchecked(f"it is over the limit of {2 * MAX_PICKLE_OPCODES:,} values")
    if id(value) in above:
        return
    if len(above) > 2 * MAX_NESTING:
        raise Unchecked(f"it is nested past the limit of {MAX_NESTING} objects")
    above = (*above, id(value))
    match value:
        case Instance(Global(name=maker), args, state) if maker in _ARRAY_MAKERS:
            yield name, _numbers((args, state), above, visits)
        case Instance(Global(name="_rebuild_qtensor"), (_, _, _, _, quantizer, *_)):
            yield _joined(name, "quantizer"), _numbers(quantizer, above, visits)
        case Instance(Global(module, maker)) if module[:5] == "torch" and maker[:8] == "_rebuild":
            pass  # a tensor
        case Instance(Global(name="set" | "frozenset"), (list(items),)):
            # The order of a set of strings changes from one process to the next.
            yield name, sorted(repr(leaf) for _, leaf in _leaves("", items, above, visits))
        case Instance(_, args, state, items):
            for part in (args[0] if isinstance(args, tuple) and len(args) == 1 else args, items):
                yield from _leaves(name, part, above, visits)
            if state is not None:
                yield from _leaves(name, state, above, visits)
        case dict() | list() | tuple():
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            for index, (key, child) in enumerate(entries):
                if key != "_metadata":  # the versions of a state dict's modules
                    label = key if isinstance(key, str | int) else index
                    yield from _leaves(_joined(name, str(label)), child, above, visits)
        case Global(module, attribute):
            yield name, f"{module}.{attribute}"
        case _ if not isinstance(value, Persistent):
            yield name, value


def _numbers(value: object, above: tuple[int, ...], visits: Iterator[int]) -> ArrayDigest:
    digest = hashlib.sha256()
    for _, leaf in _leaves("", value, above, visits):
        digest.update(ascii(leaf).encode() + b"\0")
    return ArrayDigest(digest.hexdigest())


def _joined(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return f"{name}#{len(taken)}" if name in taken else name
