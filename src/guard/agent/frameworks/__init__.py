"""Snapshots of a script that trains through a framework. There is one module for each.

A snapshot is the framework's own checkpoint, and what that leaves out: the position in the data
(batches.py), the random state, and what has changed in the script's objects (variables.py).
calls.py puts these together, and call_sites.py tells which `train()` or `fit()` they belong to.

Unlike loops/, this needs no torch, which Keras may do without.
"""
