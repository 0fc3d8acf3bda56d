"""The daemon and its queue: admission, recovery, the unit file and metrics."""
