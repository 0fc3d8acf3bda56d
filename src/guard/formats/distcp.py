"""torch.distributed.checkpoint: a folder of .distcp files, indexed by a pickled `.metadata`.

With `use_collectives=False`, each rank N indexes its own files in `__N.metadata` instead.

A .distcp file cannot be checked by itself, so `inspect` calls this module directly, not through the
registry.
"""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from guard.formats.base import (
    EPOCH_KEYS,
    STEP_KEYS,
    ByteRange,
    Contents,
    Torn,
    Unchecked,
    find_epoch,
    find_step,
    names_optimizer,
)
from guard.formats.pickle import Global, Instance, as_mapping, read_pickle
from guard.formats.torch_save import check_zip, find_pickle
from guard.formats.zip import MAGIC, read_archives

_RANK_FILE = re.compile(r"__(\d{1,9})(?:_\d+\.distcp|\.metadata)")


class _Item(Struct):
    """One entry of `.metadata`: where a tensor's shard or another value is stored."""

    name: str
    file: str
    offset: int
    size_bytes: int
    is_tensor: bool


def metadata_names(shard: str) -> list[str]:
    """The names that the index of this .distcp file can have: its rank's own, or the shared one."""
    rank = _RANK_FILE.fullmatch(shard)
    return [f"__{rank[1]}.metadata", ".metadata"] if rank else [".metadata"]


def _metadata_of(shard: Path) -> Path:
    """The index of a .distcp file. If a folder was saved to in both ways, that is the newer."""
    paths = [shard.with_name(name) for name in metadata_names(shard.name)]
    present = [path for path in paths if path.is_file()]
    return max(present, key=lambda path: path.stat().st_mtime_ns, default=paths[-1])


def _find_metadata(folder: Path) -> list[Path]:
    """The files that index the folder's checkpoint. Raises Torn if one is missing."""
    names = os.listdir(folder)
    first = _metadata_of(folder / "__0_0.distcp")
    if first.name == ".metadata" and first.is_file():
        return [first]
    if not any(name.endswith(".metadata") and _RANK_FILE.fullmatch(name) for name in names):
        raise Torn("it has no .metadata, which is written last")
    last_rank = max(int(match[1]) for name in names if (match := _RANK_FILE.fullmatch(name)))
    found = []
    for rank in range(last_rank + 1):
        found.append(folder / f"__{rank}.metadata")
        if not found[-1].is_file():
            raise Torn(f"it has no {found[-1].name}, which rank {rank} writes last")
    return found


def _read_items(path: Path) -> list[_Item]:
    with path.open("rb") as file:
        metadata = as_mapping(read_pickle(ByteRange(file)).root)
    if "storage_data" not in metadata:
        raise Unchecked("its .metadata is not laid out as guard expects")
    kinds = as_mapping(metadata.get("state_dict_metadata"))
    return [_parse_item(*entry, kinds) for entry in as_mapping(metadata["storage_data"]).items()]


def _file_sizes(items: list[_Item]) -> dict[str, int]:
    """The least size of each file that holds these items."""
    sizes: dict[str, int] = {}
    for item in items:
        sizes[item.file] = max(sizes.get(item.file, 0), item.offset + item.size_bytes)
    return sizes


def check_folder(folder: Path) -> Contents:
    indexes = [_read_items(path) for path in _find_metadata(folder)]
    items = [item for index in indexes for item in index]
    for name, size_bytes in _file_sizes(items).items():
        if not (folder / name).is_file():
            raise Torn(f"{name} is missing")
        if (missing := size_bytes - (folder / name).stat().st_size) > 0:
            raise Torn(f"{name} ends {missing:,} bytes too soon")
    counters = [_read_counters(folder, index) for index in indexes]
    steps = sorted({step for step in map(find_step, counters) if step is not None})
    if len(steps) > 1:
        raise Torn(f"its ranks' files are of different steps, {steps[0]} and {steps[-1]}")
    return Contents(
        "distcp",
        step=steps[0] if steps else None,
        epoch=find_epoch(counters[0]),
        has_optimizer=any(names_optimizer(item.name) for item in items),
        has_tensors=any(item.is_tensor for item in items),
    )


def check_shard(path: Path, source: ByteRange) -> Contents:
    """Check one .distcp file. Only .metadata can tell if it was cut between two archives."""
    is_zip = source.size_bytes > 0 and MAGIC.startswith(source.head(4))
    has_tensors = is_zip and check_zip(source).has_tensors
    try:
        sizes = _file_sizes(_items_by_file(path).get(path.name, []))
    except (FileNotFoundError, Torn):
        raise Unchecked("there is no whole .metadata beside it to give its length") from None
    source.require(sizes.get(path.name, 0))
    return Contents("distcp", has_tensors=has_tensors)


def _items_by_file(shard: Path) -> dict[str, list[_Item]]:
    metadata = _metadata_of(shard)
    stat = metadata.stat()
    return _read_by_file(metadata, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=1)  # a folder's shards are read one after another
def _read_by_file(metadata: Path, identity: tuple[int, ...]) -> dict[str, list[_Item]]:
    by_file: dict[str, list[_Item]] = {}
    for item in _read_items(metadata):
        by_file.setdefault(item.file, []).append(item)
    return by_file


def _parse_item(index: object, storage_info: object, kinds: dict[object, object]) -> _Item:
    match as_mapping(index), as_mapping(storage_info):
        case {"fqn": str(name)}, {
            "relative_path": str(file),
            "offset": int(at),
            "length": int(size),
        }:
            if "/" in file or "\0" in file or len(file.encode()) > 255:
                raise Unchecked("its .metadata names a file outside the folder")
            match kinds.get(name):
                case Instance(Global(name="TensorStorageMetadata")):
                    return _Item(name, file, at, size, is_tensor=True)
            return _Item(name, file, at, size, is_tensor=False)
    raise Unchecked("its .metadata is not laid out as guard expects")


def _read_counters(folder: Path, items: list[_Item]) -> dict[object, object]:
    keys = (*STEP_KEYS, *EPOCH_KEYS)
    return {item.name: _read_value(folder, item) for item in items if item.name in keys}


def _read_value(folder: Path, item: _Item) -> object:
    """Read a value that is not a tensor, which is saved as a torch archive of its own."""
    with (folder / item.file).open("rb") as file:
        try:
            archives = read_archives(ByteRange(file).part(item.offset, item.size_bytes))
            member = find_pickle(archives[0]) if archives else None
            return read_pickle(member.data).root if member else None
        except (Torn, Unchecked):
            return None  # an extension may have compressed or encrypted it


def items_of_shard(path: Path, source: ByteRange) -> list[tuple[str, ByteRange]]:
    """The name and place of each tensor in a .distcp file. Empty if nothing indexes the file."""
    try:
        items = _items_by_file(path).get(path.name, [])
    except FileNotFoundError:
        return []
    return [(i.name, source.part(i.offset, i.size_bytes)) for i in items if i.is_tensor]


def read_item_names(metadata: BinaryIO) -> dict[str, dict[int, str]]:
    """For each file that a `.metadata` lists, the name of the item at each offset."""
    labels: dict[str, dict[int, str]] = {}
    storage_data = as_mapping(read_pickle(ByteRange(metadata)).root).get("storage_data")
    for index, storage_info in as_mapping(storage_data).items():
        match as_mapping(index), as_mapping(storage_info):
            case {"fqn": str(name)}, {"relative_path": str(file), "offset": int(offset)}:
                labels.setdefault(file, {})[offset] = name
    return labels
