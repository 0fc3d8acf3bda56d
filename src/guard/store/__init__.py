"""The checkpoint store."""
