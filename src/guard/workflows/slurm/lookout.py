"""Stopping the run before Slurm does.

Slurm's own SIGTERM goes to every process at once, loader workers too, and a batch script hears
nothing of a preemption until its grace time is over. So guard watches the job's clock itself.
"""

import os
import signal
import threading
import time
from contextlib import suppress

from guard.core.errors import GuardError
from guard.core.threads import signals_blocked
from guard.workflows.slurm import controller
from guard.workflows.slurm.controller import Standing

TIME_LIMIT, PREEMPTION = "time_limit", "preemption"

_TO_FINISH_S = 30.0  # after the grace: for hashing the last save, and for requeueing
_PREEMPTIBLE_POLL_S = 30.0
_POLL_S = 300.0  # each look is a request to a controller that the whole cluster shares
_SLURM_EARLINESS_S = 60.0  # sbatch(1): --signal may come this much earlier than asked
_EARLIEST_WARNING_S = 900.0  # that a job script's own --signal is taken to ask for


def lead_s(grace_s: float) -> float:
    """How long before the time limit a stop must begin."""
    return grace_s + _TO_FINISH_S


def due_in_s(job: Standing, grace_s: float) -> float:
    """A short job still gets half of its time to train in."""
    return 0.0 if job.preempted else job.left_s - min(lead_s(grace_s), job.limit_s / 2)


def cause_of_stop(job: Standing, grace_s: float) -> str | None:
    """Why Slurm would have sent a SIGTERM just now, if it leaves the rest to guard.

    None after scancel, and when Slurm has requeued the job itself.
    """
    if not job.going:
        return TIME_LIMIT if job.timed_out else None
    if job.preempted:
        return PREEMPTION
    window_s = max(lead_s(grace_s) + _SLURM_EARLINESS_S, min(_EARLIEST_WARNING_S, job.limit_s / 2))
    return TIME_LIMIT if job.left_s <= window_s else None


def start(job_id: str, job: Standing, grace_s: float) -> None:
    with signals_blocked():
        threading.Thread(target=_watch, args=(job_id, job, grace_s), daemon=True).start()


def _watch(job_id: str, job: Standing, grace_s: float) -> None:
    while (wait_s := due_in_s(job, grace_s)) > 0:
        time.sleep(min(wait_s, _PREEMPTIBLE_POLL_S if job.preemptible else _POLL_S))
        with suppress(GuardError):  # the last answer stands
            job = controller.standing(job_id)
        if not job.going:
            return
    os.kill(os.getpid(), signal.SIGTERM)
