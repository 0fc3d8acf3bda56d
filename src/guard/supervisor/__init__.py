"""One run: the loop, the process tree, the terminal, signals and the keeper."""

__path__.append(f"{__path__[0]}/../compat/supervisor")  # see guard/compat/__init__.py
