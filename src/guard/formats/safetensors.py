"""safetensors: eight bytes of length, a JSON header, then the tensors with no gaps."""

import json
import math
from typing import Annotated

import msgspec

from guard.formats.base import (
    DTYPES,
    ITEM_BYTES,
    ByteRange,
    Contents,
    SavedObject,
    Tensor,
    Torn,
    Unchecked,
    dense_strides,
    find_epoch,
    find_step,
    names_optimizer,
)

_DTYPES = {code: name for name, code, _, _ in DTYPES if code}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Size, _Size]


def has_magic(head: bytes) -> bool:
    """The format has no magic number, so look for a plausible length and the start of JSON."""
    return head[4:8] == bytes(4) and head[8:10] == b'{"'


def check(source: ByteRange) -> Contents:
    start = 8 + int.from_bytes(source.read(0, 8), "little")
    try:
        header = msgspec.json.decode(source.read(8, start - 8), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(
            header.pop("__metadata__", b"{}"), type=dict[str, str] | None
        )
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Torn("its header is damaged") from None
    except RecursionError:
        raise Unchecked("its header is nested too deeply") from None
    tensors, end = [], start
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        tensors.append(_tensor(name, entry, source, start))
        if tensors[-1].offset != end:
            raise Torn("its tensors overlap or leave gaps")
        end += tensors[-1].size_bytes
    if end != source.size_bytes:
        raise Torn(f"{source.size_bytes - end:,} bytes follow its last tensor")
    top: dict[object, object] = dict((metadata or {}).items())
    return Contents(
        "safetensors",
        tensors,
        step=find_step(top),
        epoch=find_epoch(top),
        has_optimizer=any(map(names_optimizer, entries)),
        has_tensors=bool(tensors),
    )


def load(source: ByteRange) -> list[SavedObject]:
    tensors = check(source).tensors
    header = json.loads(source.read(8, int.from_bytes(source.head(8), "little")))
    return [SavedObject(tensors, header.get("__metadata__") or {})]


def _tensor(name: str, entry: _Entry, source: ByteRange, start: int) -> Tensor:
    first, last = entry.data_offsets
    place = source.part(start + first, last - first)
    dtype = _DTYPES.get(entry.dtype, entry.dtype.lower())
    if dtype in ITEM_BYTES and math.prod(entry.shape) * ITEM_BYTES[dtype] != place.size_bytes:
        raise Torn("one of its tensors does not have the size of its shape")
    strides = dense_strides(entry.shape)
    return Tensor(name, dtype, entry.shape, strides, 0, place.start, place.size_bytes)
