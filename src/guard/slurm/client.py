"""Querying a Slurm job through scontrol, and stopping the run before the job ends.

Slurm's own SIGTERM goes to every process at once, including loader workers, and a batch script is
not told of a preemption until its grace time is over. So guard stops the run before Slurm does.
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

_THREAD_NAME = "slurm-clock"
_FINISH_S = 30.0  # allowed after the grace period, to hash the last checkpoint and to requeue
_PREEMPTIBLE_POLL_S = 30.0
_POLL_S = 300.0  # each poll is a request to a controller that the whole cluster shares
_SLURM_EARLINESS_S = 60.0  # sbatch(1): --signal may come this much earlier than asked
_MAX_SIGNAL_LEAD_S = 900.0  # the longest lead assumed of a batch script's own --signal


class JobInfo(NamedTuple):
    """A job, as the controller sees it. Times are seconds since the epoch."""

    name: str  # names this job only. The plain id of an array's last task names the whole array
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
    def is_active(self) -> bool:
        return self.state in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING")

    @property
    def limit_s(self) -> float:
        return self.end_s - self.start_s if self.end_s and self.start_s else math.inf

    @property
    def left_s(self) -> float:
        return self.end_s - time.time() if self.end_s else math.inf

    @property
    def timed_out(self) -> bool:
        return not self.is_active and self.reason == "TimeLimit"


def job_info(job_id: str) -> JobInfo:
    """Ask the controller about a job. Raises GuardError."""
    shown = _scontrol("show", "job", job_id)
    head = rf"^JobId={re.escape(job_id)} (?:ArrayJobId=(\d+) ArrayTaskId=(\d+) )?"
    # Users choose the job's name, before these fields, and its paths, after them. Either could
    # imitate a field, so skip the name and take the first of each.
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
    """Requeue the job, or raise GuardError. `Incomplete` keeps a cancelled job cancelled."""
    _scontrol("requeue", *([] if job.timed_out else ["Incomplete"]), job.name)


def error_message(done: subprocess.CompletedProcess[bytes]) -> str:
    """The stderr of a Slurm command, on one line."""
    lines = (re.sub(r"^\w+: (error: )?", "", line) for line in os.fsdecode(done.stderr).split("\n"))
    message = "; ".join(line.strip() for line in lines if line.strip())
    return message or f"{done.args[0]} exited with {done.returncode}"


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
        raise GuardError(error_message(done))
    return os.fsdecode(done.stdout)


def lead_time_s(grace_s: float) -> float:
    """How long before the time limit a stop must begin."""
    return grace_s + _FINISH_S


def due_in_s(job: JobInfo, grace_s: float) -> float:
    """The time until a stop must begin. A short job still gets half of its time to train in."""
    return 0.0 if job.preempted else job.left_s - min(lead_time_s(grace_s), job.limit_s / 2)


def cause_of_stop(job: JobInfo, grace_s: float) -> str | None:
    """TIME_LIMIT or PREEMPTION, if that explains a SIGTERM just now and guard should requeue.

    None after scancel, and when Slurm has requeued the job itself.
    """
    if not job.is_active:
        return TIME_LIMIT if job.timed_out else None
    if job.preempted:
        return PREEMPTION
    window_s = max(
        lead_time_s(grace_s) + _SLURM_EARLINESS_S, min(_MAX_SIGNAL_LEAD_S, job.limit_s / 2)
    )
    return TIME_LIMIT if job.left_s <= window_s else None


def watch_time_limit(job_id: str, job: JobInfo, grace_s: float) -> None:
    """Send this process SIGTERM when a stop is due. One thread serves all of the process's runs."""
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        return
    with signals_blocked():
        arguments = job_id, job, grace_s
        threading.Thread(target=_watch, name=_THREAD_NAME, args=arguments, daemon=True).start()


def _watch(job_id: str, job: JobInfo, grace_s: float) -> None:
    while (wait_s := due_in_s(job, grace_s)) > 0:
        time.sleep(min(wait_s, _PREEMPTIBLE_POLL_S if job.preemptible else _POLL_S))
        with suppress(GuardError):  # keep the last answer
            job = job_info(job_id)
        if not job.is_active:
            return
    os.kill(os.getpid(), signal.SIGTERM)
