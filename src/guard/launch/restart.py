"""--restart: resuming by itself, after a crash or a limit."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from guard.core import clock
from guard.core.errors import GuardError
from guard.core.units import format_duration
from guard.launch.attempt import resume_once
from guard.launch.from_record import Secrets
from guard.launch.preflight import pause, wait_until_clear
from guard.launch.resume_args import asks_guard, likely_arguments, resume_arguments
from guard.runs.records import Event, Manifest
from guard.runs.writer import RunWriter
from guard.supervisor.job import Job
from guard.supervisor.session import Session
from guard.supervisor.start import Interrupted

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

MAX_IDLE_ATTEMPTS = 3
_FIRST_BACK_OFF_S = 1.0
_LONGEST_BACK_OFF_S = 300.0
_STEADY_S = 600.0  # after an attempt this long, the back-off starts again from its shortest
# A restart would defeat the first, repeat the second, and wait in vain for the third.
_MEANT_TO_END = ("timeout", "diverged", "node_lost")


def restart_warnings(job: Job) -> list[str]:
    """Better known at the start than at the first crash."""
    if resume_arguments(job, None) is not None or asks_guard(job):
        return []
    return [
        "--restart knows no way to tell this script its checkpoint, so it will not restart once "
        f"there is one. Add --resume-args '{likely_arguments(job)}', or --self-resuming."
    ]


def restarted(
    session: Session, job: Job, outcome: "Outcome", secrets: Secrets, as_now: Collection[str] = ()
) -> "Outcome":
    """Carry on from `outcome` as far as the job's --restart allows, and return the last one."""
    most, first = job.settings.restart, outcome.manifest.attempts[-1].number
    for number in range(1, most + 2):
        if not most or session.asked_to_end or not calls_for_restart(outcome.manifest):
            break
        if number > most:
            _tell(session, outcome, "gave_up", f"not restarting: --restart {most} is used up")
            break
        if idle_attempts(outcome.manifest, first) >= MAX_IDLE_ATTEMPTS:
            why = f"{MAX_IDLE_ATTEMPTS} attempts in a row made no progress"
            _tell(session, outcome, "gave_up", f"not restarting: {why}")
            break
        wait = partial(_wait, session, job, outcome, f"{number} of {most}", first)
        try:
            outcome = resume_once(session, outcome.run, job, secrets, as_now=as_now, wait=wait)
        except (GuardError, OSError) as error:
            _tell(session, outcome, "gave_up", f"not restarting: {error}")
            break
        except Interrupted as signalled:
            why = f"guard received {signalled.number.name}"
            _tell(session, outcome, "gave_up", f"not restarting: {why}")
            raise
    return outcome


def calls_for_restart(manifest: Manifest) -> bool:
    kind = manifest.reason.kind if manifest.reason else None
    return manifest.state in ("failed", "stopped") and kind not in _MEANT_TO_END


def idle_attempts(manifest: Manifest, first: int) -> int:
    """How many in a row, up to the last and from number `first` on, saved nothing further on."""
    by_number = {c.number: c for c in manifest.checkpoints}
    idle = 0
    for attempt in reversed(manifest.attempts[first - 1 :]):
        start = by_number.get(attempt.resumed_from or 0)
        saves = (c for c in manifest.checkpoints if c.attempt == attempt.number)
        for save in (c for c in saves if c.state == "intact" and c.role == "resume"):
            if start is None or save.step is None or start.step is None or save.step > start.step:
                return idle
        idle += 1
    return idle


def back_off_s(manifest: Manifest, first: int) -> float:
    seconds = 0.0
    for attempt in manifest.attempts[first - 1 :]:
        was_steady = (attempt.duration_s or 0) >= _STEADY_S
        seconds = max(_FIRST_BACK_OFF_S, 0 if was_steady else min(2 * seconds, _LONGEST_BACK_OFF_S))
    return seconds


def _wait(session: Session, job: Job, outcome: "Outcome", count: str, first: int) -> None:
    seconds = back_off_s(outcome.manifest, first)
    message = f"restarting in {format_duration(seconds)} ({count})"
    _tell(session, outcome, "restarting", message)
    pause(session, seconds, message)
    wait_until_clear(session, outcome.run, job, only_drain=False)


def _tell(session: Session, outcome: "Outcome", event: str, message: str) -> None:
    session.console.warn(*(message if "\n" in message else f"{message}.").split("\n"))
    attempt = outcome.manifest.attempts[-1].number
    line = Event(time=clock.stamp(), attempt=attempt, event=event, message=message)
    with suppress(OSError):
        RunWriter(outcome.run).append_event(line)
