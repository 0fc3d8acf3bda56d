"""A process tree, its output and its terminal. Nothing here knows about runs."""
