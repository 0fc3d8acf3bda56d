"""The objects on a remote. docs/formats.md describes each field.

These are a stored format: add fields with defaults, and never rename or retype one.

Which blocks and versions a remote has, and where they lie.

Which of the files in a run's folder are its record, and so travel with it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import Annotated, Literal, NamedTuple, TypeVar

import zstandard
from blake3 import blake3
from msgspec import Meta, Struct

from guard.core import jsonio
from guard.core.units import MIB
from guard.remotes.transport import RemoteError
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store.blocks import MAX_DEPTH
from guard.store.records import Version

T = TypeVar("T")

FORMAT_NAME = "format"
FORMAT = b"guard remote 1\n"
PACK_BYTES = 16 * MIB  # 64 requests for a GiB, and little to hold in memory or to send again
PART_BYTES = 4 * MIB  # of a record's file. When it grows, only its last part is sent again
_LARGEST_RECORD_BYTES = 256 * MIB

RUN_ID = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"
_HASH = r"[0-9a-f]{32}"
_SNAPSHOT = re.compile(rf"runs/({RUN_ID})\.([0-9]{{8}})\.{_HASH}\.snapshot")

ObjectName = Annotated[str, Meta(pattern=rf"^data/{RUN_ID}/{_HASH}\.(pack|catalog|part)\Z")]

_FOLDERS = ("inputs", "nodes")
_AT_THE_TOP = r"\w[\w.-]*\.(jsonl?|log|log\.1)|SHA256SUMS|\.self-resuming"
_LONGEST_NAME_BYTES = 255


class DamagedObjectError(RemoteError):
    """An object is not what its name says."""


class Pack(Struct):
    name: ObjectName
    blocks: list[tuple[bytes, bytes, Annotated[int, Meta(gt=0, le=2 * MIB)]]]  # id, base, size


class Catalog(Struct):
    """What was sent for one checkpoint."""

    packs: list[Pack]
    versions: list[Version]


class CheckpointEntry(Struct):
    checkpoint: Checkpoint
    kind: Literal["safety", "kept"]
    objects: list[ObjectName]  # every catalog and pack that it needs
    sealed: bool = False  # so it stays for good


class Reach(Struct, frozen=True):
    """How far an attempt got."""

    started_at: str
    last_checkpoint: int
    stage: Literal[0, 1, 2]  # live, lost or finished
    seen_at: str


class Revision(Struct, kw_only=True):
    """A run, as one push left it."""

    name: str
    folder: str  # where the run's folder was
    history: list[Reach]
    manifest: str  # the text of manifest.json
    files: dict[str, list[ObjectName]]
    checkpoints: list[CheckpointEntry]
    sealed: list[ObjectName] = []  # never deleted, so other runs may use them


def _hash(data: bytes) -> str:
    return blake3(data).hexdigest(16)


def data_name(run_id: str, kind: str, data: bytes) -> str:
    return f"data/{run_id}/{_hash(data)}.{kind}"


def revision_name(run_id: str, number: int, data: bytes) -> str:
    return f"runs/{run_id}.{number:08}.{_hash(data)}.snapshot"


def parse_revision_name(name: str) -> tuple[str, int] | None:
    match = _SNAPSHOT.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def compressed(data: bytes) -> bytes:
    return zstandard.compress(data)


def checked(name: str, stored: bytes) -> bytes:
    """The content of any object but a pack, which must have the hash in its name."""
    try:
        if 0 <= zstandard.frame_content_size(stored) <= _LARGEST_RECORD_BYTES:
            data = zstandard.decompress(stored)
            if name.rsplit(".", 1)[0].endswith(_hash(data)):
                return data
    except zstandard.ZstdError:
        pass
    raise DamagedObjectError(f"{name} is damaged; delete it there, and push the run again")


def parsed(what: str, data: bytes, kind: type[T]) -> T:
    try:
        return jsonio.decode(data, kind)
    except ValueError as error:
        raise DamagedObjectError(f"{what} is damaged: {error}") from None


class PackLocation(NamedTuple):
    order: int  # of the pack, as it was sent
    pack: str
    offset: int
    size_bytes: int
    id: bytes
    base: bytes
    catalog: str


class Inventory:
    """Two stores may code a block differently, so it can lie in several places."""

    def __init__(self) -> None:
        self.versions: dict[str, tuple[Version, str]] = {}  # and the name of its catalog
        self._places: dict[bytes, list[PackLocation]] = defaultdict(list)
        self._orders = count()

    def add(self, name: str, catalog: Catalog, present: Container[str]) -> None:
        self.versions.update((version.sha256, (version, name)) for version in catalog.versions)
        for pack in catalog.packs:
            offset, order = 0, next(self._orders)
            for id, base, size_bytes in pack.blocks if pack.name in present else ():
                self._places[id].append(
                    PackLocation(order, pack.name, offset, size_bytes, id, base, name)
                )
                offset += size_bytes

    def chain(self, id: bytes, most_depth: int = MAX_DEPTH) -> list[PackLocation]:
        """The shortest way to have the block, its deepest base first. Empty if there is none."""
        chains = []
        for place in self._places.get(id, ()):
            if not place.base:
                return [place]
            if most_depth and (under := self.chain(place.base, most_depth - 1)):
                chains.append([*under, place])
        return min(chains, key=len, default=[])

    def objects_for(self, hashes: Iterable[str]) -> list[str] | None:
        """The catalogs and packs that these files need, or None if something is lacking."""
        names = set()
        for sha256 in hashes:
            if sha256 not in self.versions:
                return None
            version, catalog = self.versions[sha256]
            names.add(catalog)
            for id in set(version.blocks()):
                if not (chain := self.chain(id)):
                    return None
                names.update(name for place in chain for name in (place.pack, place.catalog))
        return sorted(names)


def is_plain(path: str) -> bool:
    """Whether it is a relative path that cannot lead out of the folder that it is put in."""
    return "\0" not in path and all(
        part not in ("", ".", "..") and len(os.fsencode(part)) <= _LONGEST_NAME_BYTES
        for part in path.split("/")
    )


def is_record_file(path: str) -> bool:
    """The manifest travels apart. A branch's copy of its parent's checkpoint stays behind."""
    folder, is_inside, _ = path.partition("/")
    if is_inside:
        return folder in _FOLDERS and is_plain(path) and not path.startswith("inputs/checkpoint/")
    return path != "manifest.json" and bool(re.fullmatch(_AT_THE_TOP, path)) and is_plain(path)


def record_files(run: RunFolder) -> list[str]:
    found = [run.path / name for name in os.listdir(run.path)]
    found += [path for folder in _FOLDERS for path in (run.path / folder).rglob("*")]
    regular = (p for p in found if p.is_file() and not p.is_symlink() and p.suffix != ".tmp")
    return sorted(filter(is_record_file, map(run.recorded, regular)))


def parts_of(run: RunFolder, path: str) -> Iterator[bytes]:
    """The file as long as it is now, however it grows meanwhile."""
    try:
        with run.resolve(path).open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            for start in range(0, size_bytes, PART_BYTES):
                yield file.read(min(PART_BYTES, size_bytes - start))
    except FileNotFoundError:
        return  # a log that was just rotated
