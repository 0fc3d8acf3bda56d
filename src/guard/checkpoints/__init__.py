"""From a file event to a line in checkpoints.jsonl, and a copy in the store.

Start at tracker.py. The keeper imports names.py, so this file imports nothing.
"""
