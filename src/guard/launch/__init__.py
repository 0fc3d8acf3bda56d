"""Starting runs. Every command goes through run_job.py, so read that first.

making a job            from_record, branch, fetch, drift, recorded_code, arguments_file,
                        moved_project
resuming                resume, resume_point, resume_args, set_aside, resumed_copy, restart,
                        preflight, lock
a checkpoint's bytes    selection, restore, starting_copy
other runs' files       overwrite_check, backup; other_runs, final_checkpoints, save_paths
suggested commands      advice, command_lines
--run-id, other nodes   run_id, join
"""
