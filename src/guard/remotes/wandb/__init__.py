"""Weights & Biases, as a place to log to and as a remote."""
