"""The command line. Each command parses its arguments, calls another package, and prints.

`main` lists the commands and says how to add one. `common` and `run_options` hold what they share,
and every other module defines commands. Output of more than a line is built in `guard.views`.
"""

import gc

# Imports make almost no garbage, yet at the default threshold they trigger many collections.
gc.set_threshold(50_000)
