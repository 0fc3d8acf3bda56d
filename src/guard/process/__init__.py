"""A process tree and its terminal: spawning, relaying output, pausing and stopping."""
