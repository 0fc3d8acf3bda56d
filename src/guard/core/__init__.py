"""Units, errors, JSON and the one atomic write."""
