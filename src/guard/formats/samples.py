"""Read a sample of each floating-point tensor in a checkpoint file."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from guard.core.paths import without_waiting
from guard.formats import distcp, hdf5_datasets, npz
from guard.formats.base import Array, ByteRange, Tensor, Torn, Unchecked
from guard.formats.registry import HEAD_BYTES, detect_format
from guard.formats.torch_save import find_pickle
from guard.formats.zip import ZipMember, has_magic, read_archives

FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

# A small tensor is read whole. Of a larger one, the same evenly spaced pieces are read each time.
_PIECES = 8
_PIECE_BYTES = 4096
_SAMPLE_BYTES = _PIECES * _PIECE_BYTES


class Sample(Struct, frozen=True):
    name: str
    dtype: str  # one of FLOAT_BYTES
    shape: tuple[int, ...]  # of the whole tensor
    data: bytes  # one or more elements, little-endian


def sample_floats(path: str | Path) -> Iterator[Sample]:
    """A sample of each float tensor that guard can locate. Raises only OSError."""
    with (
        open(path, "rb", opener=without_waiting) as file,
        suppress(Torn, Unchecked, zlib.error),
    ):
        source = ByteRange(file)
        is_shard = os.fspath(path).endswith(".distcp")
        parts = distcp.items_of_shard(Path(path), source) if is_shard else [("", source)]
        for prefix, part in parts:
            for array in _arrays(part):
                if array.dtype in FLOAT_BYTES and (data := _read_sample(array)):
                    name = f"{prefix}.{array.name}".strip(".")
                    yield Sample(name, array.dtype, array.shape, data)


def _arrays(source: ByteRange) -> Iterator[Array]:
    if has_magic(source.head(HEAD_BYTES)):
        members = read_archives(source)[0]
        if not find_pickle(members):
            yield from _arrays_in_zip(members)
            return
    yield from _arrays_in_file(source)


def _arrays_in_zip(members: list[ZipMember]) -> Iterator[Array]:
    """Those of an .npz, a .keras or a stable-baselines3 model."""
    for member in members:
        if member.name.endswith(".npy"):
            yield from filter(None, [npz.find_array(member)])
        elif member.name.endswith(".h5") and not member.compressed:
            yield from _arrays_in_file(member.data)
        elif member.name.endswith(".pth") and not member.compressed:
            for array in _arrays_in_file(member.data):
                yield array._replace(name=f"{member.name.removesuffix('.pth')}.{array.name}")


def _arrays_in_file(source: ByteRange) -> Iterator[Array]:
    format = detect_format(source.head(HEAD_BYTES))
    if format and format.name == "hdf5":
        yield from hdf5_datasets.find_arrays(source)
    elif format:
        tensors = format.check(source).tensors
        yield from (_as_array(tensor, source) for tensor in tensors if 0 not in tensor.shape)


def _as_array(tensor: Tensor, source: ByteRange) -> Array:
    """The part of its storage from the tensor's first element to its last."""
    start = tensor.offset + tensor.storage_offset * tensor.item_bytes
    end = tensor.offset + min(tensor.end_bytes, tensor.size_bytes)
    return Array(tensor.name, tensor.dtype, tensor.shape, ByteRange(source.file, start, end))


def _read_sample(array: Array) -> bytes:
    data, item_bytes = array.data, FLOAT_BYTES[array.dtype]
    if array.deflated_at is not None:  # only its start can be reached without inflating it all
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        head = inflater.decompress(data.head(2 * _SAMPLE_BYTES), array.deflated_at + _SAMPLE_BYTES)
        sample = head[array.deflated_at :]
    elif data.size_bytes <= _SAMPLE_BYTES:
        sample = data.head(_SAMPLE_BYTES)
    else:
        last = (data.size_bytes - _PIECE_BYTES) // item_bytes
        starts = (last * piece // (_PIECES - 1) * item_bytes for piece in range(_PIECES))
        sample = b"".join(data.read(start, _PIECE_BYTES) for start in starts)
    return sample[: len(sample) - len(sample) % item_bytes]
