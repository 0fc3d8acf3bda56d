"""The ways in which the store says no. After any of them it holds all that it held before."""

from guard.core.errors import GuardError


class StoreError(GuardError):
    """The store could not do what was asked."""


class NotStoredError(StoreError):
    """Nothing in the store goes by that name."""


class ChangedError(StoreError):
    """A file changed while it was read, or no longer has the SHA-256 that was recorded."""


class NoRoomError(StoreError):
    """The disk is full, or would go under the floor that the store was given."""


class DamagedError(StoreError):
    """Something in the store is missing, or is not what was written."""


class UnsavedError(StoreError):
    """A checkout would overwrite a file of which the store has no copy."""
