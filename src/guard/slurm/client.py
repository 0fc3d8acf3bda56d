"""Asking Slurm about a job, through scontrol, and watching the job's time limit.

Slurm's own SIGTERM goes to every process at once, loader workers too, and a batch script hears
nothing of a preemption until its grace time is over. So guard stops the run before Slurm does.
"""

import math
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from guard.core.errors import GuardError
from guard.core.threads import signals_blocked

_TIMEOUT_S = 30.0  # by default, Slurm's commands give up on the controller after 10 s

TIME_LIMIT, PREEMPTION = "time_limit", "preemption"

_WATCHER = "slurm-clock"
_TO_FINISH_S = 30.0  # after the grace: for hashing the last save, and for requeueing
_PREEMPTIBLE_POLL_S = 30.0
_POLL_S = 300.0  # each look is a request to a controller that the whole cluster shares
_SLURM_EARLINESS_S = 60.0  # sbatch(1): --signal may come this much earlier than asked
_EARLIEST_WARNING_S = 900.0  # that a job script's own --signal is taken to ask for


class JobInfo(NamedTuple):
    """A job, as the controller sees it. Times are seconds since the epoch."""

    name: str  # of it alone: the id of an array's last task is also the whole array's
    state: str
    reason: str
    is_batch: bool
    may_requeue: bool
    restarts: int
    start_s: int | None
    end_s: int | None  # at its time limit or, once it is preempted, at the end of its grace
    preemptible: bool
    preempted: bool

    @property
    def going(self) -> bool:
        return self.state in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING")

    @property
    def limit_s(self) -> float:
        return self.end_s - self.start_s if self.end_s and self.start_s else math.inf

    @property
    def left_s(self) -> float:
        return self.end_s - time.time() if self.end_s else math.inf

    @property
    def timed_out(self) -> bool:
        return not self.going and self.reason == "TimeLimit"


def job_info(job_id: str) -> JobInfo:
    """Ask the controller about a job. Raises GuardError."""
    shown = _scontrol("show", "job", job_id)
    head = rf"^JobId={re.escape(job_id)} (?:ArrayJobId=(\d+) ArrayTaskId=(\d+) )?"
    # The job's name comes before these fields, and its paths after: users' text.
    own = re.search(rf"{head}.*?\n   UserId=(.*)", shown, re.MULTILINE | re.DOTALL)
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", own[3]))) if own else {}
    if own is None or "JobState" not in fields:
        raise GuardError(f"scontrol does not show job {job_id}")
    return JobInfo(
        name=f"{own[1]}_{own[2]}" if own[1] else job_id,
        state=fields["JobState"],
        reason=fields.get("Reason", ""),
        is_batch=fields.get("BatchFlag", "0") != "0",
        may_requeue=fields.get("Requeue") == "1",
        restarts=_number(fields.get("Restarts")) or 0,
        start_s=_number(fields.get("StartTime")),
        end_s=_number(fields.get("EndTime")),
        preemptible="PreemptEligibleTime" in fields,
        preempted=fields.get("PreemptTime", "None") != "None",
    )


def request_requeue(job: JobInfo) -> None:
    """Requeue it, or raise GuardError. Without `Incomplete`, Slurm revives a cancelled job."""
    _scontrol("requeue", *([] if job.timed_out else ["Incomplete"]), job.name)


def complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    """What one of Slurm's commands said as it failed, on one line."""
    lines = (re.sub(r"^\w+: (error: )?", "", line) for line in os.fsdecode(done.stderr).split("\n"))
    said = "; ".join(line.strip() for line in lines if line.strip())
    return said or f"{done.args[0]} exited with {done.returncode}"


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise GuardError(f"cannot run scontrol: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GuardError("scontrol does not answer") from None
    if done.returncode:
        raise GuardError(complaint(done))
    return os.fsdecode(done.stdout)


def lead_s(grace_s: float) -> float:
    """How long before the time limit a stop must begin."""
    return grace_s + _TO_FINISH_S


def due_in_s(job: JobInfo, grace_s: float) -> float:
    """The time until a stop must begin. A short job still gets half of its time to train in."""
    return 0.0 if job.preempted else job.left_s - min(lead_s(grace_s), job.limit_s / 2)


def cause_of_stop(job: JobInfo, grace_s: float) -> str | None:
    """Why Slurm would have sent a SIGTERM just now, if it leaves the rest to guard.

    None after scancel, and when Slurm has requeued the job itself.
    """
    if not job.going:
        return TIME_LIMIT if job.timed_out else None
    if job.preempted:
        return PREEMPTION
    window_s = max(lead_s(grace_s) + _SLURM_EARLINESS_S, min(_EARLIEST_WARNING_S, job.limit_s / 2))
    return TIME_LIMIT if job.left_s <= window_s else None


def watch_time_limit(job_id: str, job: JobInfo, grace_s: float) -> None:
    """Send this process SIGTERM when a stop is due. One thread serves all of its runs."""
    if any(thread.name == _WATCHER for thread in threading.enumerate()):
        return
    with signals_blocked():
        arguments = job_id, job, grace_s
        threading.Thread(target=_watch, name=_WATCHER, args=arguments, daemon=True).start()


def _watch(job_id: str, job: JobInfo, grace_s: float) -> None:
    while (wait_s := due_in_s(job, grace_s)) > 0:
        time.sleep(min(wait_s, _PREEMPTIBLE_POLL_S if job.preemptible else _POLL_S))
        with suppress(GuardError):  # the last answer stands
            job = job_info(job_id)
        if not job.going:
            return
    os.kill(os.getpid(), signal.SIGTERM)
