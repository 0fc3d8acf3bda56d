"""What guard asks of Slurm, through its own commands."""

import math
import os
import re
import subprocess
import time
from typing import NamedTuple

from guard.core.errors import GuardError

_PATIENCE_S = 30.0  # by default, Slurm's commands give up on the controller after 10 s


class Standing(NamedTuple):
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


def standing(job_id: str) -> Standing:
    """Raises GuardError."""
    shown = _scontrol("show", "job", job_id)
    head = rf"^JobId={re.escape(job_id)} (?:ArrayJobId=(\d+) ArrayTaskId=(\d+) )?"
    # The job's name comes before these fields, and its paths after: users' text.
    own = re.search(rf"{head}.*?\n   UserId=(.*)", shown, re.MULTILINE | re.DOTALL)
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", own[3]))) if own else {}
    if own is None or "JobState" not in fields:
        raise GuardError(f"scontrol does not show job {job_id}")
    return Standing(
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


def requeue(job: Standing) -> None:
    """Raises GuardError. Without `Incomplete`, Slurm would revive a job cancelled just now."""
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
            timeout=_PATIENCE_S,
        )
    except OSError as error:
        raise GuardError(f"cannot run scontrol: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GuardError("scontrol does not answer") from None
    if done.returncode:
        raise GuardError(complaint(done))
    return os.fsdecode(done.stdout)
