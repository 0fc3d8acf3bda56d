"""The objects on a remote. docs/remote-format.md describes each field.

These are a stored format: add fields with defaults, and never rename or retype one.
"""

import re
from typing import Annotated, Literal, TypeVar

import zstandard
from blake3 import blake3
from msgspec import Meta, Struct

from guard.core import jsonio
from guard.core.units import MIB
from guard.remotes.transport import RemoteError
from guard.runs.records import Checkpoint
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


class DamagedObjectError(RemoteError):
    """An object is not what its name says."""


class Pack(Struct):
    name: ObjectName
    blocks: list[tuple[bytes, bytes, Annotated[int, Meta(gt=0, le=2 * MIB)]]]  # id, base, size


class Catalog(Struct):
    """What was sent for one checkpoint."""

    packs: list[Pack]
    versions: list[Version]


class Entry(Struct):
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


class Snapshot(Struct, kw_only=True):
    """A run, as one push left it."""

    name: str
    folder: str  # where the run's folder was
    history: list[Reach]
    manifest: str  # the text of manifest.json
    files: dict[str, list[ObjectName]]
    checkpoints: list[Entry]
    sealed: list[ObjectName] = []  # never deleted, so other runs may use them


def _hash(data: bytes) -> str:
    return blake3(data).hexdigest(16)


def data_name(run_id: str, kind: str, data: bytes) -> str:
    return f"data/{run_id}/{_hash(data)}.{kind}"


def snapshot_name(run_id: str, number: int, data: bytes) -> str:
    return f"runs/{run_id}.{number:08}.{_hash(data)}.snapshot"


def parse_snapshot_name(name: str) -> tuple[str, int] | None:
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
