"""What guard infers from the user's command line and script, and how it adds arguments to them.

To support another training framework, add it to frameworks.py; another shell or launcher, to
launchers.py. The keeper imports launchers.py, so this file imports nothing.
"""
