"""Taking runs to other places, and bringing them back."""

__path__.append(f"{__path__[0]}/../compat/remotes")  # see guard/compat/__init__.py
