"""What a remote holds: its objects and their names, and which of a run's files are sent.

The structs are a stored format, which docs/formats.md describes: add fields with defaults, and
never rename or retype one.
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
from guard.provenance.fingerprints import redact_output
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
_MAX_OBJECT_BYTES = 256 * MIB

RUN_ID = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"
_HASH = r"[0-9a-f]{32}"
_REVISION_NAME = re.compile(rf"runs/({RUN_ID})\.([0-9]{{8}})\.{_HASH}\.snapshot")

ObjectName = Annotated[str, Meta(pattern=rf"^data/{RUN_ID}/{_HASH}\.(pack|catalog|part)\Z")]
Mode = Annotated[int, Meta(ge=0, le=0o777)]

_RECORD_FOLDERS = ("inputs", "nodes")
_TOP_LEVEL_RECORD_FILE = r"\w[\w.-]*\.(jsonl?|log|log\.1)|SHA256SUMS|\.self-resuming"
_MAX_NAME_BYTES = 255

_parts_without_secrets: set[tuple[RunFolder, str]] = set()  # a mirror need not scan them again


class DamagedObjectError(RemoteError):
    """An object does not match the hash in its name, or cannot be parsed."""


class Pack(Struct):
    """An object that holds blocks of the store, end to end."""

    name: ObjectName
    blocks: list[tuple[bytes, bytes, Annotated[int, Meta(gt=0, le=2 * MIB)]]]  # id, base, size


class Catalog(Struct):
    """The index of the packs and file versions that were sent for one checkpoint."""

    packs: list[Pack]
    versions: list[Version]


class CheckpointEntry(Struct):
    checkpoint: Checkpoint
    kind: Literal["safety", "kept"]
    objects: list[ObjectName]  # every catalog and pack that it needs
    sealed: bool = False  # never deleted from the remote
    modes: dict[str, Mode] = {}  # the permissions of its files, by their paths within it


class ResultEntry(Struct):
    """A small file from the run's `output/`."""

    part: ObjectName  # all of it
    mode: Mode


class AttemptProgress(Struct, frozen=True):
    """How far an attempt got."""

    started_at: str
    last_checkpoint: int
    stage: Literal[0, 1, 2]  # live, lost or finished
    seen_at: str


class Revision(Struct, kw_only=True):
    """A run, as one push left it. It is stored as a `.snapshot` object."""

    name: str
    folder: str  # where the run's folder was
    history: list[AttemptProgress]
    manifest: str  # the text of manifest.json
    files: dict[str, list[ObjectName]]
    checkpoints: list[CheckpointEntry]
    snapshot: CheckpointEntry | None = None  # the manifest's, if it could be sent. Never sealed
    sealed: list[ObjectName] = []  # never deleted, so other runs may use them
    modes: dict[str, Mode] = {}  # the permissions of `files`
    # Not among `files`, in which earlier releases refuse a path under output/.
    results: dict[str, ResultEntry] = {}


def _hash(data: bytes) -> str:
    return blake3(data).hexdigest(16)


def data_name(run_id: str, kind: str, data: bytes) -> str:
    return f"data/{run_id}/{_hash(data)}.{kind}"


def revision_name(run_id: str, number: int, data: bytes) -> str:
    return f"runs/{run_id}.{number:08}.{_hash(data)}.snapshot"


def parse_revision_name(name: str) -> tuple[str, int] | None:
    match = _REVISION_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def compressed(data: bytes) -> bytes:
    return zstandard.compress(data)


def unpack(name: str, stored: bytes) -> bytes:
    """Decompress an object other than a pack, and check it against the hash in its name."""
    try:
        if 0 <= zstandard.frame_content_size(stored) <= _MAX_OBJECT_BYTES:
            data = zstandard.decompress(stored)
            if name.rsplit(".", 1)[0].endswith(_hash(data)):
                return data
    except zstandard.ZstdError:
        pass
    raise DamagedObjectError(f"{name} is damaged; delete it there, and push the run again")


def parse(what: str, data: bytes, kind: type[T]) -> T:
    try:
        return jsonio.decode(data, kind)
    except ValueError as error:
        raise DamagedObjectError(f"{what} is damaged: {error}") from None


class PackLocation(NamedTuple):
    """Where one block is on a remote."""

    order: int  # the pack's position in the order of sending
    pack: str
    offset: int
    size_bytes: int
    id: bytes
    base: bytes
    catalog: str


class Inventory:
    """The blocks and file versions that a remote has, gathered from its catalogs.

    Two stores may encode a block differently, so it can be in several packs.
    """

    def __init__(self) -> None:
        self.versions: dict[str, tuple[Version, str]] = {}  # and the name of its catalog
        self._locations: dict[bytes, list[PackLocation]] = defaultdict(list)
        self._orders = count()

    def add(self, name: str, catalog: Catalog, present: Container[str]) -> None:
        self.versions.update((version.sha256, (version, name)) for version in catalog.versions)
        for pack in catalog.packs:
            offset, order = 0, next(self._orders)
            for id, base, size_bytes in pack.blocks if pack.name in present else ():
                self._locations[id].append(
                    PackLocation(order, pack.name, offset, size_bytes, id, base, name)
                )
                offset += size_bytes

    def chain(self, id: bytes, max_depth: int = MAX_DEPTH) -> list[PackLocation]:
        """The shortest chain of deltas that gives the block, base first. Empty if there is none."""
        chains = []
        for location in self._locations.get(id, ()):
            if not location.base:
                return [location]
            if max_depth and (bases := self.chain(location.base, max_depth - 1)):
                chains.append([*bases, location])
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
                names.update(
                    name for location in chain for name in (location.pack, location.catalog)
                )
        return sorted(names)


def is_safe_path(path: str) -> bool:
    """Whether it is a relative path that cannot lead out of the folder that it is put in."""
    return "\0" not in path and all(
        part not in ("", ".", "..") and len(os.fsencode(part)) <= _MAX_NAME_BYTES
        for part in path.split("/")
    )


def is_record_file(path: str) -> bool:
    """Whether a push sends this file. The manifest is in the revision, so it does not count."""
    folder, is_inside, _ = path.partition("/")
    if is_inside:
        return (
            folder in _RECORD_FOLDERS
            and is_safe_path(path)
            and not path.startswith("inputs/checkpoint/")
        )
    return (
        path != "manifest.json"
        and bool(re.fullmatch(_TOP_LEVEL_RECORD_FILE, path))
        and is_safe_path(path)
    )


def record_files(run: RunFolder) -> list[str]:
    """The run's files that a push sends. A branch's copy of its parent's checkpoint is not one."""
    found = [run.path / name for name in os.listdir(run.path)]
    found += [path for folder in _RECORD_FOLDERS for path in (run.path / folder).rglob("*")]
    regular = (p for p in found if p.is_file() and not p.is_symlink() and p.suffix != ".tmp")
    return sorted(filter(is_record_file, map(run.recorded, regular)))


def parts_of(run: RunFolder, path: str) -> Iterator[bytes]:
    """Read the file in parts, up to its present size even if it grows. A log is redacted."""
    is_log = path.endswith((".log", ".log.1")) and not path.startswith("inputs/")
    try:
        with run.resolve(path).open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            while part := file.read(min(PART_BYTES, size_bytes - file.tell())):
                if is_log and len(part) == PART_BYTES and (end := part.rfind(b"\n") + 1):
                    file.seek(end - len(part), os.SEEK_CUR)  # a secret must not be cut in two
                    part = part[:end]
                yield redacted(RunFolder(run.resolve(path).parent), part) if is_log else part
    except FileNotFoundError:
        return  # a log that was just rotated


def redacted(run: RunFolder, part: bytes) -> bytes:
    """Text that the run wrote, without the secrets that guard knows."""
    if (run, digest := _hash(part)) in _parts_without_secrets:
        return part
    text = redact_output(run, part.decode(errors="surrogateescape"))
    if (data := text.encode(errors="surrogateescape")) == part:
        _parts_without_secrets.add((run, digest))
    return data
