"""Slurm: submitting a job, stopping a run before the job's time limit, and requeueing it."""
