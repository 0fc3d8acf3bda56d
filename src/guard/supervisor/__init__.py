"""Supervising one attempt at a run.

Read in this order: session.py (the way in), start.py (up to the child's start), attempt.py (from
there to the finished record), messages.py and loop.py (the limits), state.py (pause and stop).
"""

__path__.append(f"{__path__[0]}/../compat/supervisor")  # see guard/compat/__init__.py
