"""Finding the files that a run writes, for checkpoints and metrics alike."""
