"""One run: the loop, the process tree, the terminal, signals and the keeper."""
