"""The store's exceptions. After any of them, the store still has everything it had before."""

from guard.core.errors import GuardError


class StoreError(GuardError):
    """The store could not do what was asked."""


class NotStoredError(StoreError):
    """Nothing in the store matches the reference."""


class ChangedError(StoreError):
    """A file changed while it was read, or no longer has the SHA-256 that was recorded."""


class NoRoomError(StoreError):
    """The disk is full, or would have less than the store's `min_free_bytes` left."""


class DamagedError(StoreError):
    """Something in the store is missing, or is not what was written."""


class UnsavedError(StoreError):
    """A checkout would overwrite a file of which the store has no copy."""
