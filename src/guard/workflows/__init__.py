"""What is done with whole runs."""
