"""The run folder and the settings of a run: records and lookup."""
