"""guard supervises training runs. Public names are listed in docs/api.md; the rest is private."""

__version__ = "0.1.0"
