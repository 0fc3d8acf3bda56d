"""The `.metadata` of a torch.distributed.checkpoint folder: what lies where in its files."""

from dataclasses import dataclass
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
from guard.formats.torch_save import find_pickle
from guard.formats.zip import read_archives


@dataclass(slots=True)
class Item:
    name: str
    file: str
    offset: int
    size_bytes: int
    is_tensor: bool


def read_items(folder: Path) -> list[Item]:
    with (folder / ".metadata").open("rb") as file:
        metadata = as_mapping(read_pickle(ByteRange(file)).root)
    if "storage_data" not in metadata:
        raise Unchecked("its .metadata is not laid out as guard expects")
    kinds = as_mapping(metadata.get("state_dict_metadata"))
    return [_item(*entry, kinds) for entry in as_mapping(metadata["storage_data"]).items()]


def file_sizes(items: list[Item]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in items:
        sizes[item.file] = max(sizes.get(item.file, 0), item.offset + item.size_bytes)
    return sizes


def read_folder(folder: Path) -> Contents:
    if not (folder / ".metadata").is_file():
        raise Torn("it has no .metadata, which is written last")
    items = read_items(folder)
    for name, size_bytes in file_sizes(items).items():
        if not (folder / name).is_file():
            raise Torn(f"{name} is missing")
        if (missing := size_bytes - (folder / name).stat().st_size) > 0:
            raise Torn(f"{name} ends {missing:,} bytes too soon")
    steps = {item.name: item for item in items if item.name in STEP_KEYS}
    return Contents(
        "distcp",
        step=find_step({name: _value(folder, item) for name, item in steps.items()}),
        has_optimizer=any(names_optimizer(item.name) for item in items),
        has_tensors=any(item.is_tensor for item in items),
    )


def _item(index: object, place: object, kinds: dict[object, object]) -> Item:
    match as_mapping(index), as_mapping(place):
        case {"fqn": str(name)}, {
            "relative_path": str(file),
            "offset": int(at),
            "length": int(size),
        }:
            if "/" in file or "\0" in file or len(file.encode()) > 255:
                raise Unchecked("its .metadata names a file outside the folder")
            match kinds.get(name):
                case Instance(Global(name="TensorStorageMetadata")):
                    return Item(name, file, at, size, is_tensor=True)
            return Item(name, file, at, size, is_tensor=False)
    raise Unchecked("its .metadata is not laid out as guard expects")


def _value(folder: Path, item: Item) -> object:
    """A value that is not a tensor is saved as a torch archive of its own."""
    with (folder / item.file).open("rb") as file:
        try:
            archives = read_archives(ByteRange(file).part(item.offset, item.size_bytes))
            member = find_pickle(archives[0]) if archives else None
            return read_pickle(member.data).root if member else None
        except (Torn, Unchecked):
            return None  # an extension may have compressed or encrypted it


def read_item_names(metadata: BinaryIO) -> dict[str, dict[int, str]]:
    """For each file that a `.metadata` lists, the name of what lies at each offset."""
    labels: dict[str, dict[int, str]] = {}
    places = as_mapping(read_pickle(ByteRange(metadata)).root).get("storage_data")
    for index, place in as_mapping(places).items():
        match as_mapping(index), as_mapping(place):
            case {"fqn": str(name)}, {"relative_path": str(file), "offset": int(offset)}:
                labels.setdefault(file, {})[offset] = name
    return labels
