"""Small pieces that every package uses: files, JSON, units, errors, locks and /proc."""

__version__ = "0.1.0"
