"""Starting runs. Every command goes through run_job.py, whose steps are the other files here."""
