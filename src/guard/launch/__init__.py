"""Starting runs. Every command goes through run_job.py, so read that first.

making a job            from_record, branch, fetch, drift, recorded_code
resuming                resume, resume_point, resume_args, restart, preflight, lock
a checkpoint's bytes    selection, restore, starting_copy
other runs' files       overwrite_check, backup
--run-id, other nodes   run_id, join
"""
