"""Copying runs to and from remotes (`push`, `pull`, `mirror`), and logging to W&B (`wandb`).

To add a kind of remote, implement `Transport` in a module beside `s3.py`, add its scheme to
`connect` in `remote.py`, and accept its address in `runs/addresses.py`.
"""

__path__.append(f"{__path__[0]}/../compat/remotes")  # see guard/compat/__init__.py
