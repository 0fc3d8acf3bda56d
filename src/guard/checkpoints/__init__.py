"""Finding, grouping and hashing a run's checkpoints."""
