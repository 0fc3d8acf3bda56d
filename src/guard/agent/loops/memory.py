"""The memory under tensors and numpy arrays. Those that share it are views of one *block*.

So `model.state_dict()` still follows the weights after a resume, and a batch that is a slice of
the data costs a snapshot nothing.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

torch: Any = sys.modules["torch"]

SAMPLED_FROM_BYTES = 1 << 26  # data in a file or a table of this size is not read in full

_ROW_BYTES = 1 << 15
_SAMPLES_OF_A_FILE = 64


@dataclass
class Block:
    data: Any  # a flat tensor over all of it
    size: int
    device: str
    is_shared: bool  # with other processes
    holder: int | None = None  # if it is as the set-up left it: a node that spans it
    digest: str = ""  # of such a one
    is_left_out: bool = False

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "data"}


class Span(NamedTuple):
    device: str
    start: int
    end: int
    array: Any


def span_of(array: Any) -> Span:
    """All the memory that it is a view of."""
    while not isinstance(array, torch.Tensor) and hasattr(array.base, "shape"):
        array = array.base
    if isinstance(array, torch.Tensor):
        storage = array.untyped_storage()
        start = storage.data_ptr()
        return Span(str(array.device), start, start + storage.nbytes(), array)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    start = address_of(array) + sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    return Span("cpu", start, start + size, array)


def address_of(array: Any) -> int:
    if isinstance(array, torch.Tensor):
        return int(array.untyped_storage().data_ptr() + array.storage_offset() * array.itemsize)
    return int(array.__array_interface__["data"][0])


def find_blocks(arrays: dict[int, Any]) -> tuple[list[Block], dict[int, tuple[int, int]]]:
    """The blocks of these arrays and, by the same keys, each one's block and offset in bytes."""
    spans = {key: span_of(array) for key, array in arrays.items()}
    groups: list[list[Span]] = []
    places, end = {}, 0
    for key, span in sorted(spans.items(), key=lambda one: (*one[1][:2], -one[1].end)):
        if not (groups and groups[-1][0].device == span.device and span.start < end):
            groups.append([])
            end = span.end
        groups[-1].append(span)
        end = max(end, span.end)
        offset = address_of(arrays[key]) - groups[-1][0].start
        places[key] = len(groups) - 1, offset if span.end > span.start else 0
    return list(map(block_over, groups)), places


def block_over(spans: list[Span]) -> Block:
    device, start, end = spans[0].device, spans[0].start, max(span.end for span in spans)
    whole = (span.array for span in spans if (span.start, span.end) == (start, end))
    tensor: Any = next((array for array in whole if isinstance(array, torch.Tensor)), None)
    if tensor is not None:
        dtype = torch.uint8 if (end - start) % tensor.itemsize else tensor.dtype
        is_shared = device == "cpu" and tensor.is_shared()
        return Block(flat(tensor, dtype), end - start, device, is_shared)
    buffer: Any = (ctypes.c_char * (end - start)).from_address(start)
    buffer.owners = spans
    return Block(_over(buffer), end - start, device, False)


def flat(tensor: Any, dtype: Any = torch.uint8) -> Any:
    """A tensor over the whole storage of this one."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _over(buffer: Any) -> Any:
    if len(buffer) == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.uint8)


def tensor_of(data: bytes) -> Any:
    return _over(bytearray(data))


def bytes_of(tensor: Any) -> bytes:
    tensor = tensor.cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def copy_of(block: Block) -> Any:
    """A saved block as new memory, on its device."""
    data = flat(block.data).to(block.device, copy=True)
    return data.share_memory_() if block.is_shared else data


def tensor_view(data: Any, offset: int, dtype: str, shape: Any, strides: Any) -> Any:
    view = torch.empty(0, dtype=getattr(torch, dtype), device=data.device)
    return view.set_(data.untyped_storage(), offset // view.itemsize, shape, strides)


def array_view(data: Any, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    return sys.modules["numpy"].ndarray(shape, dtype, flat(data).numpy(), offset, strides)


class Checksum:
    """Of a block, at the speed of memory. A GPU is not waited for until `str` is called.

    The block is laid out in rows. Summing both its rows and its columns also shows a new order.
    A large file that is mapped into memory is only sampled: it keeps its own contents.
    """

    def __init__(self, block: Block) -> None:
        data = flat(block.data)
        if block.device == "cpu" and len(data) >= SAMPLED_FROM_BYTES and _is_file(data.data_ptr()):
            starts = range(0, len(data), len(data) // _SAMPLES_OF_A_FILE)
            data = torch.cat([data[start : start + _ROW_BYTES] for start in starts])
        whole = len(data) - len(data) % _ROW_BYTES
        self._sums = [data[whole:].clone()]
        if whole:
            rows = data[:whole].view(torch.int64).view(-1, _ROW_BYTES // 8)
            self._sums += [rows.sum(0), rows.sum(1)]

    def __str__(self) -> str:
        return hashlib.sha256(b"".join(map(bytes_of, self._sums))).hexdigest()[:16]


def _is_file(address: int) -> bool:
    """Whether what is at this address is a file's own contents, and not a private copy."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            addresses, modes, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(text, 16) for text in addresses.split(b"-"))
            if start <= address < end:
                is_copy = b"w" in modes and b"p" in modes
                return path.startswith(b"/") and os.path.isfile(path) and not is_copy
    return False
