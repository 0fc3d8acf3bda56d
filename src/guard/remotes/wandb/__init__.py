"""Weights & Biases: logging a run to it (`logger`), and using a project as a remote (`remote`)."""
