"""Limits, readings and time in; decisions out. No I/O and no clock."""
