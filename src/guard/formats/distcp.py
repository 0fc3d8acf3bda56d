"""torch.distributed.checkpoint: a folder of .distcp files, indexed by a pickled `.metadata`.

A .distcp file cannot be checked by itself, so `inspect` calls this module directly, not through the
registry.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from guard.formats.base import (
    STEP_KEYS,
    ByteRange,
    Contents,
    Torn,
    Unchecked,
    find_step,
    names_optimizer,
)
from guard.formats.pickle import Global, Instance, as_mapping, read_pickle
from guard.formats.torch_save import check_zip, find_pickle
from guard.formats.zip import MAGIC, read_archives


@dataclass(slots=True)
class _Item:
    """One entry of `.metadata`: where a tensor's shard or another value is stored."""

    name: str
    file: str
    offset: int
    size_bytes: int
    is_tensor: bool


def _read_items(folder: Path) -> list[_Item]:
    with (folder / ".metadata").open("rb") as file:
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
    if not (folder / ".metadata").is_file():
        raise Torn("it has no .metadata, which is written last")
    items = _read_items(folder)
    for name, size_bytes in _file_sizes(items).items():
        if not (folder / name).is_file():
            raise Torn(f"{name} is missing")
        if (missing := size_bytes - (folder / name).stat().st_size) > 0:
            raise Torn(f"{name} ends {missing:,} bytes too soon")
    steps = {item.name: item for item in items if item.name in STEP_KEYS}
    return Contents(
        "distcp",
        step=find_step({name: _read_value(folder, item) for name, item in steps.items()}),
        has_optimizer=any(names_optimizer(item.name) for item in items),
        has_tensors=any(item.is_tensor for item in items),
    )


def check_shard(path: Path, source: ByteRange) -> Contents:
    """Check one .distcp file. Only .metadata can tell if it was cut between two archives."""
    is_zip = source.size_bytes > 0 and MAGIC.startswith(source.head(4))
    has_tensors = is_zip and check_zip(source).has_tensors
    try:
        stat = (path.parent / ".metadata").stat()
        sizes = _shard_sizes(path.parent, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except (FileNotFoundError, Torn):
        raise Unchecked("there is no whole .metadata beside it to give its length") from None
    source.require(sizes.get(path.name, 0))
    return Contents("distcp", has_tensors=has_tensors)


@lru_cache(maxsize=1)  # a folder's shards are inspected one after another
def _shard_sizes(folder: Path, metadata_identity: tuple[int, ...]) -> dict[str, int]:
    return _file_sizes(_read_items(folder))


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


def _read_value(folder: Path, item: _Item) -> object:
    """Read a value that is not a tensor, which is saved as a torch archive of its own."""
    with (folder / item.file).open("rb") as file:
        try:
            archives = read_archives(ByteRange(file).part(item.offset, item.size_bytes))
            member = find_pickle(archives[0]) if archives else None
            return read_pickle(member.data).root if member else None
        except (Torn, Unchecked):
            return None  # an extension may have compressed or encrypted it


def read_item_names(metadata: BinaryIO) -> dict[str, dict[int, str]]:
    """For each file that a `.metadata` lists, the name of the item at each offset."""
    labels: dict[str, dict[int, str]] = {}
    storage_data = as_mapping(read_pickle(ByteRange(metadata)).root).get("storage_data")
    for index, storage_info in as_mapping(storage_data).items():
        match as_mapping(index), as_mapping(storage_info):
            case {"fqn": str(name)}, {"relative_path": str(file), "offset": int(offset)}:
                labels.setdefault(file, {})[offset] = name
    return labels
