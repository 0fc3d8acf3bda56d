"""Running under Slurm: writing the job, stopping in time, requeueing and resuming."""
