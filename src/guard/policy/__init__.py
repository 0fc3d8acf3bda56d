"""The limits, as pure code: readings and the time go in, and a decision comes out.

Nothing here does I/O or reads a clock. Each kind of limit has a file, and decide.py lists them.
"""
