"""What commands print: runs as text, terminal screens and HTML pages.

A module named after a command builds that command's output. `run_view` reads a run's state,
`wording` has the shared phrases, and `text` lays out fields and tables.
"""
