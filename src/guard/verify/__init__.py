"""Checking results: `guard verify`, `diff`, `which` and `replay`."""
