"""Acting on an existing run from outside: pausing or stopping it, and removing it."""
