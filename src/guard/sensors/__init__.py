"""Memory, disk and GPUs, as readings. What cannot be read is None, never zero."""
