"""Units, errors, JSON and the one atomic write."""

__version__ = "0.1.0"
