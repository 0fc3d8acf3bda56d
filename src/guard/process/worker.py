"""The command that starts a worker: a process of guard's own, for work that is slow or may hang."""

import sys
from typing import Literal

# guard/worker_main.py runs each of these. A supervisor or a daemon that outlives an upgrade goes
# on starting them, so a name and its arguments must keep working in later releases.
WorkerName = Literal[
    "checkpoints",
    "storing",
    "snapshots",
    "provenance",
    "neighbours",
    "push",
    "wandb",
    "wandb-sdk",
    "cuda-checkpoint",
    "cgroup-probe",
    "job-entry",
    "job-main",
    "job-recovery",
    "notify",
]


def worker_command(name: WorkerName, *arguments: object) -> list[str]:
    """-P keeps the user's directory off sys.path, where a file of theirs could shadow a module."""
    return [sys.executable, "-P", "-m", "guard.worker_main", name, *map(str, arguments)]
