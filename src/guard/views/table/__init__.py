"""The table of runs, as data. `views/ls.py`, `table_text.py` and `table_csv.py` print it.

`summaries` reads the runs, and `query.build_table` answers a `Query` about them. For that,
`columns` names what can be asked for, `conditions` filters, `differing` chooses the settings to
show, and `groups` averages.
"""
