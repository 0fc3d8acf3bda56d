"""Snapshots of a plain PyTorch loop, which has no checkpoint code of its own.

Saving (training.py) finds where the script is (position.py) and what it can reach from there
(capture.py). Resuming (resumption.py) runs the set-up again, in code that has been rewritten to go
straight to that place (rewrite.py), and then puts the state back (restore.py).
"""
