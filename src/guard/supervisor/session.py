"""Supervising in this process: one attempt after another, and then exiting as the last one did."""

import os
import signal
from typing import TYPE_CHECKING, NoReturn

from guard.supervisor.inbox import Inbox, Voice
from guard.supervisor.job import Job
from guard.supervisor.launch import Interrupted, launch
from guard.supervisor.terminal import fill_standard_streams

if TYPE_CHECKING:
    from guard.supervisor.supervise import Outcome, ShowProgress


class Session:
    """Takes over the process's signals for good, so there is one, made before any thread."""

    def __init__(self, *, quiet: bool, progress: "ShowProgress") -> None:
        fill_standard_streams()
        self.inbox, self.voice = Inbox(), Voice(quiet=quiet)
        self._progress = progress

    def run(self, job: Job) -> "Outcome":
        """Raises GuardError if the job cannot start."""
        try:
            launched = launch(job, self.inbox, self.voice)
        except Interrupted as interruption:
            self.die_of(interruption.number)
        attempt = launched.manifest.attempts[-1].number
        self.voice.mention(f"run {launched.folder.id}" + f", attempt {attempt}" * (attempt > 1))

        from guard.supervisor.supervise import supervise  # not before the child has started

        return supervise(launched, self.inbox, self.voice, self._progress)

    def exit_as(self, outcome: "Outcome") -> NoReturn:
        if outcome.ending.by_sigint:
            self.die_of(signal.SIGINT)
        self.voice.flush()
        code = outcome.ending.exit_code
        os._exit(125 if code is None else code)  # a thread may be stuck in a driver

    def die_of(self, number: signal.Signals) -> NoReturn:
        """Only dying of SIGINT ends the shell loop that called guard; exiting 130 does not."""
        self.voice.flush()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)
        os._exit(128 + number)
