"""The job queue, and the daemon that starts its jobs.

`submit` writes a job to the `queue`, which is a folder of files. The daemon (`main`) calls the
`scheduler` in a loop, which asks `admission` what to do and has `jobs` and `preemption` do it. A
job's process begins in `job_entry` and continues in `job_main`. If the job is cut short,
`job_recovery` decides whether to resume it.
"""
