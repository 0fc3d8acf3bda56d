"""Snapshots of a plain PyTorch loop, which has no checkpoint code of its own.

To save, training.py waits for the loop to turn, finds where the script is (position.py), and
copies all that it can reach from there into a graph (capture.py, describe.py).

To resume, the set-up runs again, in code that goes straight on to that place (rewrite.py,
resumption.py). The saved graph is laid over what the set-up made (pairing.py, restore.py), and
the result is captured once more, to check that it equals what was saved.
"""
