"""A run's folder and settings: the records in it, reading and writing them, and finding it."""
