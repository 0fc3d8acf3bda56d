"""The run folder: records and lookup."""
