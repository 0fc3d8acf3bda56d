"""Every way to start a run: exec, resume, restart, branch and eval."""
