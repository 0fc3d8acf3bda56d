"""--restart: whether to resume a run after a crash or a limit, and how long to wait first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from guard.core.errors import GuardError
from guard.core.units import format_duration
from guard.launch.from_record import Secrets
from guard.launch.preflight import sleep_with_status, wait_until_clear
from guard.launch.resume import Resume, prepared_resume
from guard.runs.checkpoints import MAX_IDLE_ATTEMPTS, idle_attempts
from guard.runs.records import Manifest
from guard.supervisor.inbox import Interrupted
from guard.supervisor.job import Job
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

GAVE_UP_PREFIX = "not restarting: "  # of the "gave_up" event, from which other nodes read why

_FIRST_BACK_OFF_S = 1.0
_MAX_BACK_OFF_S = 300.0
_STEADY_S = 600.0  # after an attempt this long, the back-off starts again from its shortest
# A restart would defeat the first, repeat the next three, and wait in vain for the last.
_NOT_RESTARTED = ("timeout", "diverged", "started_over", "refused", "node_lost")


class Restarts:
    """The restarts that follow one command's first attempt, whose outcome was `first`."""

    def __init__(
        self,
        session: Session,
        job: Job,
        first: "Outcome",
        resume: Resume | None,
        secrets: Secrets | None,
    ) -> None:
        self._session, self._job, self._secrets = session, job, secrets
        self.resume = Resume(run=first.run, configs_as_now=resume.configs_as_now if resume else ())
        self._first_attempt = first.manifest.attempts[-1].number
        self._count = 0
        self._has_given_up = False

    def is_due(self, outcome: "Outcome") -> bool:
        """Whether to restart now. If one is called for but not allowed, the user is told why."""
        manifest, allowed = outcome.manifest, self._job.settings.restart
        if self._has_given_up or self._session.asked_to_end or not calls_for_restart(manifest):
            return False
        if self._count >= allowed:
            self._give_up(outcome, f"--restart {allowed} is used up")
        elif idle_attempts(manifest, self._first_attempt) >= MAX_IDLE_ATTEMPTS:
            self._give_up(outcome, f"{MAX_IDLE_ATTEMPTS} attempts in a row made no progress")
        return not self._has_given_up

    def prepared(self, outcome: "Outcome") -> AbstractContextManager[Job]:
        """As `prepared_resume`, but it first backs off, and waits until the machine is fit."""
        self._count += 1
        wait = partial(self._wait, outcome)
        return prepared_resume(self._session, self._job, self.resume, self._secrets, wait)

    @contextmanager
    def giving_up_on_error(self, outcome: "Outcome") -> Iterator[None]:
        """A restart that cannot begin is recorded as given up, and `outcome` stands."""
        try:
            yield
        except (GuardError, OSError) as error:
            self._give_up(outcome, str(error))
        except Interrupted as signalled:
            self._give_up(outcome, f"guard received {signalled.number.name}")
            raise

    def _wait(self, outcome: "Outcome") -> None:
        seconds = back_off_s(outcome.manifest, self._first_attempt)
        count = f"{self._count} of {self._job.settings.restart}"
        message = f"restarting in {format_duration(seconds)} ({count})"
        self._session.announce(outcome, "restarting", message)
        sleep_with_status(self._session, seconds, message)
        wait_until_clear(self._session, outcome.run, self._job, only_drain=False)

    def _give_up(self, outcome: "Outcome", why: str) -> None:
        self._has_given_up = True
        self._session.announce(outcome, "gave_up", f"{GAVE_UP_PREFIX}{why}")


def calls_for_restart(manifest: Manifest) -> bool:
    """Whether the run ended in a way that --restart is for."""
    kind = manifest.reason.kind if manifest.reason else None
    return manifest.state in ("failed", "stopped") and kind not in _NOT_RESTARTED


def back_off_s(manifest: Manifest, first: int) -> float:
    """The wait before a restart. It doubles with each short attempt, from number `first` on."""
    seconds = 0.0
    for attempt in manifest.attempts[first - 1 :]:
        was_steady = (attempt.duration_s or 0) >= _STEADY_S
        seconds = max(_FIRST_BACK_OFF_S, 0 if was_steady else min(2 * seconds, _MAX_BACK_OFF_S))
    return seconds
