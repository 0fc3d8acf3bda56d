"""The checkpoint store: content-addressed, deduplicated by tensor, and delta-compressed.

    from guard.store import Store

    store = Store()
    store.add("out/ckpt.pt")
    commit = store.commit("after warm-up", step=500)
    store.checkout(commit.id, to="warm.pt")

A *version* is one file's content. It is cut into *extents*, one for each tensor, and the *rest*,
which is all other bytes joined together. Both are cut into *blocks* of at most 1 MiB, each named by
its hash. A block may be stored as a difference from a *base* block, which may have a base in turn:
a *chain*. Commits, the index of added paths and runs' *holds* keep versions from being collected.

A run's large checkpoint is first stored as a *plain copy*, and made a version only if it is kept.

Writing goes through `add`, `plain` or `compress`, and then `ingest`, `codec` and `transaction`;
reading through `refs`, `checkout` and `read`. `repository` owns the folder and its locks.
docs/formats.md specifies the bytes.
"""

from guard.store.api import Store
from guard.store.errors import (
    ChangedError,
    DamagedError,
    NoRoomError,
    NotStoredError,
    StoreError,
    UnsavedError,
)
from guard.store.records import (
    Added,
    Checked,
    Commit,
    Damage,
    FileStatus,
    Freed,
    Hold,
    HoldKind,
    Restored,
    Sizes,
    StoredFile,
    TensorLoss,
)

__all__ = [
    "Added",
    "ChangedError",
    "Checked",
    "Commit",
    "Damage",
    "DamagedError",
    "FileStatus",
    "Freed",
    "Hold",
    "HoldKind",
    "NoRoomError",
    "NotStoredError",
    "Restored",
    "Sizes",
    "Store",
    "StoreError",
    "StoredFile",
    "TensorLoss",
    "UnsavedError",
]
