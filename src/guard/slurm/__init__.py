"""Running inside a Slurm job, and submitting one."""
