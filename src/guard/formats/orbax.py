"""Orbax: a folder whose `_CHECKPOINT_METADATA` gets a commit time once all else is written.

Each saved tree has a `_METADATA` that names its arrays. The arrays themselves are in TensorStore's
format, which guard does not read, so the check rests on the commit.
"""

import json
import os
import struct
from pathlib import Path

from guard.formats.base import ByteRange, Contents, Torn, Unchecked, names_optimizer

MARKER = "_CHECKPOINT_METADATA"

_MANIFEST_HEAD = struct.Struct("<4xQ")  # a magic number, and the length of the whole manifest


def check_folder(folder: Path) -> Contents:
    metadata = _read_json(folder / MARKER)
    if not metadata.get("commit_timestamp_nsecs"):
        raise Torn("Orbax has not committed it")
    handlers = metadata.get("item_handlers")
    for item in handlers if isinstance(handlers, dict) else ():
        if not os.path.isdir(folder / item):
            raise Torn(f"its item {item} is missing")
    arrays = [name for tree in folder.rglob("_METADATA") for name in _array_names(tree, folder)]
    for manifest in folder.rglob("manifest.ocdbt"):
        _check_database(manifest, (folder / MARKER).stat().st_mtime_ns)
    if not arrays:
        raise Unchecked("it names no arrays")
    has_optimizer = any("opt_state" in name or names_optimizer(name) for name in arrays)
    return Contents("orbax", has_optimizer=has_optimizer, has_tensors=True)


def _array_names(path: Path, folder: Path) -> list[str]:
    """The arrays in one `_METADATA`, as in `state/opt_state/mu`."""
    metadata = _read_json(path)
    if metadata.get("use_ocdbt") and not path.with_name("manifest.ocdbt").exists():
        raise Torn("its manifest.ocdbt is missing")
    tree = metadata.get("tree_metadata")
    item = path.parent.relative_to(folder)
    keys = tree if isinstance(tree, dict) else ()  # each is the repr of a tuple of strings
    return ["/".join([str(item), *key.split("'")[1::2]]) for key in keys]


def _check_database(manifest: Path, committed_ns: int) -> None:
    with manifest.open("rb") as file:
        source = ByteRange(file)
        source.require(*_MANIFEST_HEAD.unpack(source.read(0, _MANIFEST_HEAD.size)))
    for found in map(Path.stat, manifest.parent.glob("d/*")):
        if not found.st_size:
            raise Torn("one of its data files is empty")
        if found.st_mtime_ns > committed_ns:
            raise Unchecked("its data was written after Orbax committed it")


def _read_json(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        source = ByteRange(file)
        try:
            found = json.loads(source.read(0, source.size_bytes))
        except (ValueError, RecursionError):
            raise Torn(f"its {path.name} is not whole JSON") from None
    if not isinstance(found, dict) or not found:
        raise Unchecked(f"its {path.name} is not laid out as guard expects")
    return found
