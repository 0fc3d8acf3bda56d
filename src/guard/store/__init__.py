"""The checkpoint store: content-addressed, deduplicated by tensor, and delta-compressed.

from guard.store import Store

store = Store()
store.add("out/ckpt.pt")
commit = store.commit("after warm-up", step=500)
store.checkout(commit.id, to="warm.pt")
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in ("errors", "records", "api"):
            if hasattr(module := import_module(f"guard.store.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
