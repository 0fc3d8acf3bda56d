"""The job queue, and the daemon that starts its jobs."""
