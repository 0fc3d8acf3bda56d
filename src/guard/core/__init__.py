"""Units, errors, settings and the one atomic write."""
