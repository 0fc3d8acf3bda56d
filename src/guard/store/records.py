"""The store's records, and the results that its methods return and its commands print as JSON.

The records are a stored format, described in docs/formats.md: add fields with defaults, and never
rename or retype one.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from guard.runs.records import Checkpoint, Metrics

BLOCK_BYTES = 1024 * 1024  # with its base and its planes, a block still fits a core's cache
ID_BYTES = 20

Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
HoldKind = Literal["safety", "kept", "branch"]


def split_ids(packed: bytes) -> Iterator[bytes]:
    """Unpack a list of block ids. They are packed end to end to keep large records small."""
    return (packed[at : at + ID_BYTES] for at in range(0, len(packed), ID_BYTES))


class Extent(Struct, kw_only=True, omit_defaults=True):
    """The bytes of one tensor, cut into blocks."""

    name: str
    dtype: str
    offset: int
    size_bytes: int
    blocks: bytes = b""


class TensorLoss(Struct, kw_only=True):
    """What sparsifying did to one tensor."""

    name: str
    method: Literal["difference", "spectrum", "mixed"]
    relative_error: float  # the Euclidean norm of the error over that of the tensor
    max_error: float


class Lossy(Struct, kw_only=True):
    """How a version was sparsified, and from which file."""

    original_sha256: Sha256
    fraction: float
    only: tuple[str, ...] = ()
    tensors: list[TensorLoss]


class Version(Struct, kw_only=True):
    """One file's content, named by its SHA-256."""

    sha256: Sha256
    size_bytes: int
    extents: list[Extent]
    rest: bytes  # the blocks of everything outside the extents, taken as one stream
    bases: bytes = b""  # the other blocks that these are differences from, at any depth
    lossy: Lossy | None = None

    def blocks(self) -> Iterator[bytes]:
        """The ids of the blocks that make up the file."""
        for packed in (self.rest, *(extent.blocks for extent in self.extents)):
            yield from split_ids(packed)

    def needs(self) -> Iterator[bytes]:
        """The ids of the file's blocks and of all their bases."""
        yield from self.blocks()
        yield from split_ids(self.bases)

    def as_file(self, path: str, mode: int | None) -> "StoredFile":
        lossy_of = self.lossy.original_sha256 if self.lossy else None
        return StoredFile(
            path=path, sha256=self.sha256, size_bytes=self.size_bytes, lossy_of=lossy_of, mode=mode
        )


class StoredFile(Struct, kw_only=True, frozen=True):
    path: str  # relative to the folder that holds the runs folder if inside it, else absolute
    sha256: Sha256  # of what a checkout gives
    size_bytes: int
    lossy_of: Sha256 | None = None  # the SHA-256 of the file that was sparsified into it
    mode: int | None = None  # the permissions for a checkout; release 0.1 left them out


class Commit(Struct, kw_only=True):
    """The files that were added since the previous commit."""

    id: Sha256
    number: int
    time: str
    message: str
    step: int | None = None
    metrics: Metrics = {}
    files: list[StoredFile]


class Tracked(Struct, kw_only=True):
    """An entry of the index: a path, as it was last added."""

    file: StoredFile
    for_commit: int  # the number of the commit that will include it
    step: int | None = None
    # A cache: while the file's `files.signature` equals `seen`, its SHA-256 is `seen_sha256`.
    seen: list[int] = []
    seen_sha256: str = ""


class Index(Struct):
    files: list[Tracked] = []  # in the order in which they were last added


class Hold(Struct, kw_only=True):
    """A run's reference to a checkpoint, which keeps it in the store."""

    run_id: str
    kind: HoldKind
    source_run_id: str  # the run that wrote it: another one, for a branch point
    checkpoint: Checkpoint
    # A path is relative to the checkpoint's own, and is empty if the checkpoint is one file.
    files: list[StoredFile]


# The rest are results, not stored records.


class Added(Struct, kw_only=True):
    file: StoredFile
    written_bytes: int  # how much the store grew
    torn: str | None = None  # why the file is not a whole checkpoint; it is stored anyway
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
    nan_weights: bool = False
    doubt: str | None = None  # why its checkpoint may be incomplete


class Sizes(Struct, kw_only=True):
    """The total size of the stored files after each stage of the store's pipeline."""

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
