"""The command line: parse, call, print."""

import gc

# Importing makes almost no garbage, yet at the default threshold is searched for it many times.
gc.set_threshold(50_000)
