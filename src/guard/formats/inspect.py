"""Whether a checkpoint is whole, judged by its structure. Its tensors' bytes are not read.

Where the tensors of a checkpoint lie in its file.

Cheap checks of formats whose tensors guard does not look for: HDF5, npz, JSON and pickles.
"""

import codecs
import math
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from guard.formats import distcp
from guard.formats.base import STEP_KEYS, ByteRange, Contents, Tensor, Torn, Unchecked, find_step
from guard.formats.pickle import as_mapping, read_pickle
from guard.formats.safetensors import looks_like_safetensors, read_safetensors
from guard.formats.torch_save import LEGACY_MAGIC, is_torch_archive, read_archive, read_legacy
from guard.formats.zip import MAGIC, Member, read_archives

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

_NPY_HEAD_BYTES = 1024
_NPY_HEADER = re.compile(  # of an array of numbers, as numpy writes it
    rb"\x93NUMPY\x01\x00(?s:..)\{'descr': '.[biufc](\d+)', 'fortran_order': \w+, "
    rb"'shape': \(([\d, ]*)\), \} *\n"
)
_Steps = msgspec.defstruct("_Steps", [(key, object, None) for key in STEP_KEYS])

_TORCH_SUFFIXES = {".pt", ".pth", ".ckpt"}
_PICKLE_SUFFIXES = _TORCH_SUFFIXES | {".pkl", ".pickle"}
_SIGNED_SUFFIXES = _PICKLE_SUFFIXES | {".npz", ".keras", ".h5", ".hdf5", ".onnx", ".gguf"}
_MAGICS = (MAGIC, b"\x80\x02" + LEGACY_MAGIC, HDF5_MAGIC)


def read_hdf5(window: ByteRange) -> Contents:
    """The superblock holds the address of the file's end, which is updated on closing."""
    head = window.read(0, 16)
    version = head[8]
    if version > 3:
        raise Unchecked(f"its HDF5 superblock has the unknown version {version}")
    start, width = (24 + 4 * version, head[13]) if version < 2 else (12, head[9])
    end = int.from_bytes(window.read(start + 2 * width, width), "little")
    root_at = start + (5 if version < 2 else 3) * width
    root = int.from_bytes(window.read(root_at, width), "little")
    window.part(0, end)
    if root >= end or (version == 3 and head[11] & 1):
        raise Torn("its writer never closed it")
    if end < window.size_bytes:
        raise Unchecked("it is longer than its superblock says, as if it was never closed")
    return Contents("hdf5", has_tensors=True)


def check_npy(member: Member) -> None:
    """An interrupted `numpy.savez` still closes its zip, around the part of an array it wrote."""
    head = member.data.head(_NPY_HEAD_BYTES)
    if member.compressed:
        try:
            head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(head, _NPY_HEAD_BYTES)
        except zlib.error:
            raise Unchecked("one of its arrays cannot be decompressed") from None
    if not head and not member.size_bytes:
        raise Torn(f"{member.name[:40]} is empty")
    if header := _NPY_HEADER.match(head):
        count = math.prod(map(int, re.findall(rb"\d+", header[2])))
        if header.end() + count * int(header[1]) > member.size_bytes:
            raise Torn(f"{member.name[:40]} is cut short")


def read_json(window: ByteRange) -> Contents:
    text = window.read(0, window.size_bytes).removeprefix(codecs.BOM_UTF8)
    # Python writes these two, and trainers' logs are full of them.
    text = text.replace(b"NaN", b"0.5").replace(b"Infinity", b"0.5").lstrip()
    try:
        # Values that are not asked for are checked but never built, so memory stays flat.
        top = msgspec.json.decode(text, type=_Steps if text.startswith(b"{") else msgspec.Raw)
    except RecursionError:
        raise Unchecked("it is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cut_in_a_number = text.endswith((b".", b"e", b"E", b"+", b"-"))
        if "truncated" in str(error) or cut_in_a_number:
            raise Torn("its JSON is cut short") from None
        raise Unchecked("it is not one JSON document") from None
    return Contents("json", step=find_step({key: getattr(top, key, None) for key in STEP_KEYS}))


def read_plain_pickle(window: ByteRange) -> Contents:
    try:
        pickle = read_pickle(window)
    except Torn:
        if b"joblib.numpy_pickle" in window.head(65536):
            raise Unchecked("joblib puts raw arrays inside its pickles") from None
        raise
    if pickle.size_bytes < window.size_bytes:
        raise Unchecked("more follows its first pickle")
    return Contents("pickle", step=find_step(as_mapping(pickle.root)))


def find_tensors(file: BinaryIO) -> list[Tensor]:
    """The tensors of a torch, safetensors or .distcp file; none if it is torn or something else.

    A .distcp file does not hold its tensors' names, so they are numbered. Raises only OSError.
    """
    window = ByteRange(file)
    try:
        head = window.head(32)
        if head.startswith(MAGIC):
            return read_zip(window).tensors
        if LEGACY_MAGIC in head:
            return read_legacy(window).tensors
        return read_safetensors(window).tensors if looks_like_safetensors(head) else []
    except (Torn, Unchecked):
        return []


def read_zip(window: ByteRange) -> Contents:
    """A torch archive, several end to end, or a zip of any other kind."""
    archives = read_archives(window)
    if not all(map(is_torch_archive, archives)):
        everything = [member for members in archives for member in members]
        for member in everything:
            if member.name.endswith(".npy"):
                check_npy(member)
        names = [member.name for member in everything]
        return Contents("zip", has_tensors=any(name.endswith((".npy", ".h5")) for name in names))
    if len(archives) == 1:
        return read_archive(archives[0])
    found = [
        replace(tensor, name=f"{number}.{tensor.name}".rstrip("."))
        for number, members in enumerate(archives)
        for tensor in read_archive(members).tensors
    ]
    return Contents("distcp", found, has_tensors=bool(found))


@dataclass(frozen=True)
class Inspection:
    state: Literal["intact", "torn", "unchecked"]
    problem: str | None = None  # why it is torn, or why a known format could not be checked
    # torch-zip, torch-legacy, safetensors, distcp, zip, hdf5, pickle or json
    format: str | None = None
    step: int | None = None
    has_optimizer: bool = False
    has_tensors: bool = False


def inspect_file(path: Path) -> Inspection:
    """Judge a file by its content, with its name as a hint. Raises only OSError."""
    suffix = path.suffix.lower()
    # Without O_NONBLOCK, opening a FIFO that has a checkpoint's name would wait for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        window = ByteRange(file)
        head = os.pread(file.fileno(), 32, 0)
        if suffix == ".distcp":
            return _policy("distcp", partial(_read_shard, path, window))
        if reader := _choose_reader(head, suffix):
            return _policy(reader[0], partial(reader[1], window))
    if suffix in _SIGNED_SUFFIXES | {".bin"} and any(m.startswith(head) for m in _MAGICS):
        return Inspection("torn", "it ends within its first bytes" if head else "it is empty")
    if suffix in _SIGNED_SUFFIXES and not any(head):
        return Inspection("torn", "it starts with zeros, as after a power loss")
    return Inspection("unchecked")


def inspect_distcp(folder: Path) -> Inspection:
    """Judge a torch.distributed.checkpoint folder against its .metadata. Raises only OSError."""
    return _policy("distcp", partial(distcp.read_folder, folder))


def _choose_reader(head: bytes, suffix: str) -> tuple[str, Callable[[ByteRange], Contents]] | None:
    if looks_like_safetensors(head):
        return "safetensors", read_safetensors
    if head.startswith(MAGIC):
        return "torch-zip" if suffix in _TORCH_SUFFIXES else "zip", read_zip
    if LEGACY_MAGIC in head:
        return "torch-legacy", read_legacy
    if head.startswith(HDF5_MAGIC):
        return "hdf5", read_hdf5
    if suffix == ".safetensors":
        return "safetensors", read_safetensors
    if suffix == ".json":
        return "json", read_json
    if suffix in _PICKLE_SUFFIXES and b"\x80\x02" <= head[:2] <= b"\x80\x05":
        return "pickle", read_plain_pickle
    return None


def _policy(format: str, read: Callable[[], Contents]) -> Inspection:
    try:
        found = read()
    except Torn as error:
        return Inspection("torn", str(error), format)
    except Unchecked as error:
        return Inspection("unchecked", str(error), format)
    return Inspection(
        "intact", None, found.format, found.step, found.has_optimizer, found.has_tensors
    )


def _read_shard(path: Path, window: ByteRange) -> Contents:
    """A .distcp cut between two of its archives looks whole: only .metadata knows its length."""
    is_zip = window.size_bytes > 0 and MAGIC.startswith(window.head(4))
    has_tensors = is_zip and read_zip(window).has_tensors
    try:
        stat = (path.parent / ".metadata").stat()
        sizes = _shard_sizes(path.parent, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except (FileNotFoundError, Torn):
        raise Unchecked("there is no whole .metadata beside it to give its length") from None
    window.part(0, sizes.get(path.name, 0))
    return Contents("distcp", has_tensors=has_tensors)


@lru_cache(maxsize=1)  # a folder's shards are inspected one after another
def _shard_sizes(folder: Path, metadata_identity: tuple[int, ...]) -> dict[str, int]:
    return distcp.file_sizes(distcp.read_items(folder))
