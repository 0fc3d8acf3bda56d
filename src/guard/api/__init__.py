"""The Python API for training scripts and notebooks. The `guard` package exports its names."""
