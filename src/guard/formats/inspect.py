"""Check whether a checkpoint is whole, and locate its tensors, without reading tensor data."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from msgspec import Struct

from guard.core.paths import without_waiting
from guard.formats import distcp, orbax
from guard.formats.base import ByteRange, Contents, Tensor, Torn, Unchecked
from guard.formats.registry import HEAD_BYTES, MAGICS, SUFFIXES_WITH_MAGIC, detect_format


class Inspection(Struct, frozen=True):
    """The result of checking one file or folder."""

    state: Literal["intact", "torn", "unchecked"]
    problem: str | None = None  # why it is torn, or why a known format could not be checked
    format: str | None = None  # a name in `registry.FORMATS`, or that of another reader
    step: int | None = None
    has_optimizer: bool = False
    has_tensors: bool = False
    epoch: int | None = None


def inspect_file(path: str | Path) -> Inspection:
    """Check a file by its content, with its suffix as a hint. Raises only OSError."""
    suffix = os.path.splitext(path)[1].lower()
    with open(path, "rb", opener=without_waiting) as file:
        source = ByteRange(file)
        head = os.pread(file.fileno(), HEAD_BYTES, 0)
        if suffix == ".distcp":
            return _run_check("distcp", partial(distcp.check_shard, Path(path), source))
        if format := detect_format(head, suffix):
            return _run_check(format.name, partial(format.check, source))
    if suffix in SUFFIXES_WITH_MAGIC | {".bin"} and any(m.startswith(head) for m in MAGICS):
        return Inspection("torn", "it ends within its first bytes" if head else "it is empty")
    if suffix in SUFFIXES_WITH_MAGIC and not any(head):
        return Inspection("torn", "it starts with zeros, as after a power loss")
    return Inspection("unchecked")


def inspect_distcp(folder: Path) -> Inspection:
    """Check a torch.distributed.checkpoint folder against its metadata. Raises only OSError."""
    return _run_check("distcp", partial(distcp.check_folder, folder))


def inspect_orbax(folder: Path) -> Inspection:
    """Check a folder that has Orbax's marker. Raises only OSError."""
    return _run_check("orbax", partial(orbax.check_folder, folder))


def find_tensors(file: BinaryIO) -> list[Tensor]:
    """The file's tensors. Empty if it is torn, or if its format's reader locates none.

    A .distcp file does not hold its tensors' names, so they are numbered. Raises only OSError.
    """
    source = ByteRange(file)
    try:
        format = detect_format(source.head(HEAD_BYTES))
        return format.check(source).tensors if format else []
    except (Torn, Unchecked):
        return []


def _run_check(format: str, check: Callable[[], Contents]) -> Inspection:
    try:
        found = check()
    except Torn as error:
        return Inspection("torn", str(error), format)
    except Unchecked as error:
        return Inspection("unchecked", str(error), format)
    return Inspection(
        "intact",
        None,
        found.format,
        found.step,
        found.has_optimizer,
        found.has_tensors,
        found.epoch,
    )
