"""Whether two runs, or two checkpoints, agree; and if not, where they part."""
