"""Running a run again from its record, to see whether it gives the same result."""
