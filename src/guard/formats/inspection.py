"""Whether a checkpoint is whole, judged by its structure. Its tensors' bytes are not read."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from guard.formats import distcp, others, zips
from guard.formats.layout import Contents, Torn, Unchecked, Window
from guard.formats.safetensors import looks_like_safetensors, read_safetensors
from guard.formats.tensors import read_zip
from guard.formats.torch_save import LEGACY_MAGIC, read_legacy

_TORCH_SUFFIXES = {".pt", ".pth", ".ckpt"}
_PICKLE_SUFFIXES = _TORCH_SUFFIXES | {".pkl", ".pickle"}
_SIGNED_SUFFIXES = _PICKLE_SUFFIXES | {".npz", ".keras", ".h5", ".hdf5", ".onnx", ".gguf"}
_MAGICS = (zips.MAGIC, b"\x80\x02" + LEGACY_MAGIC, others.HDF5_MAGIC)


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
        window = Window(file)
        head = os.pread(file.fileno(), 32, 0)
        if suffix == ".distcp":
            return _judge("distcp", partial(_read_shard, path, window))
        if reader := _choose_reader(head, suffix):
            return _judge(reader[0], partial(reader[1], window))
    if suffix in _SIGNED_SUFFIXES | {".bin"} and any(m.startswith(head) for m in _MAGICS):
        return Inspection("torn", "it ends within its first bytes" if head else "it is empty")
    if suffix in _SIGNED_SUFFIXES and not any(head):
        return Inspection("torn", "it starts with zeros, as after a power loss")
    return Inspection("unchecked")


def inspect_distcp(folder: Path) -> Inspection:
    """Judge a torch.distributed.checkpoint folder against its .metadata. Raises only OSError."""
    return _judge("distcp", partial(distcp.read_folder, folder))


def _choose_reader(head: bytes, suffix: str) -> tuple[str, Callable[[Window], Contents]] | None:
    if looks_like_safetensors(head):
        return "safetensors", read_safetensors
    if head.startswith(zips.MAGIC):
        return "torch-zip" if suffix in _TORCH_SUFFIXES else "zip", read_zip
    if LEGACY_MAGIC in head:
        return "torch-legacy", read_legacy
    if head.startswith(others.HDF5_MAGIC):
        return "hdf5", others.read_hdf5
    if suffix == ".safetensors":
        return "safetensors", read_safetensors
    if suffix == ".json":
        return "json", others.read_json
    if suffix in _PICKLE_SUFFIXES and b"\x80\x02" <= head[:2] <= b"\x80\x05":
        return "pickle", others.read_plain_pickle
    return None


def _judge(format: str, read: Callable[[], Contents]) -> Inspection:
    try:
        found = read()
    except Torn as error:
        return Inspection("torn", str(error), format)
    except Unchecked as error:
        return Inspection("unchecked", str(error), format)
    return Inspection(
        "intact", None, found.format, found.step, found.has_optimizer, found.has_tensors
    )


def _read_shard(path: Path, window: Window) -> Contents:
    """A .distcp cut between two of its archives looks whole: only .metadata knows its length."""
    is_zip = window.size_bytes > 0 and zips.MAGIC.startswith(window.head(4))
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
