"""Finding the largest batch that fits."""
