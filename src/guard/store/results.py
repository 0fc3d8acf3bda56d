"""What the store's methods return. With --json, the commands print these."""

from typing import Literal

from msgspec import Struct

from guard.store.records import StoredFile, TensorLoss


class Added(Struct, kw_only=True):
    file: StoredFile
    written_bytes: int  # what the store grew by
    torn: str | None = None  # why the file is not a whole checkpoint; it is stored all the same
    losses: list[TensorLoss] = []


class FileStatus(Struct, kw_only=True):
    path: str
    state: Literal["clean", "added", "changed", "missing"]
    stored: StoredFile  # as it was last added


class Restored(Struct, kw_only=True):
    path: str  # absolute
    sha256: str
    size_bytes: int
    step: int | None = None
    lossy: bool = False
    written: bool = True  # False if those bytes were there already


class Sizes(Struct, kw_only=True):
    """What is left of the files' bytes after each stage."""

    versions: int
    original_bytes: int
    deduplicated_bytes: int
    sparsified_bytes: int
    compressed_bytes: int


class Freed(Struct, kw_only=True):
    versions: int = 0
    size_bytes: int = 0


class Damage(Struct, kw_only=True):
    problem: str
    versions: list[str] = []  # the SHA-256 of each version that can no longer be checked out
    used_by: list[str] = []  # the commits, runs and added paths that have those versions


class Checked(Struct, kw_only=True):
    versions: int
    damage: list[Damage]
