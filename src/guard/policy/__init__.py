"""The limits, as pure code: readings and the time go in, and a decision comes out.

Nothing here does I/O or reads a clock. Each kind of limit has a file, and decide.py lists them.

To add a limit, add its option to runs/options.py and its field to `Limits` in runs/records.py,
convert one to the other in limits.py, and list a `Policy` for it in decide.py.
"""
