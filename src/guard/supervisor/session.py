"""Supervising in this process: one attempt after another, and then exiting as the last one did."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn, Self

from guard.core.progress import OnProgress, ShowProgress
from guard.process.terminal import fill_standard_streams
from guard.runs.writer import RunWriter, new_event
from guard.supervisor.inbox import Console, Inbox, Signalled
from guard.supervisor.job import Job
from guard.supervisor.start import ENDING_SIGNALS, Interrupted, OnFolder, start_child, wait

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome
    from guard.supervisor.control import Action, Reply

_SIGNAL_FORGOTTEN_S = 120.0  # a script that lives on this long has dealt with a Ctrl-C or a hang-up


class Session:
    """Takes over the process's signals for good, so there is one, made before any thread.

    Importing numpy starts threads, so that must come after. Between attempts, a signal that would
    end a program raises Interrupted from `run`, `wait` and `progress`. Used as a context manager,
    the session lets that unwind the block, and then dies of the signal.
    """

    def __init__(self, *, quiet: bool, progress: ShowProgress) -> None:
        fill_standard_streams()
        self.inbox, self.console = _HeedingInbox(), Console(quiet=quiet)
        self.show_progress = progress
        self._on_folder: list[OnFolder] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Interrupted):
            self.die_of(error.number)
        self.console.flush()

    def run(self, job: Job) -> "Outcome":
        """Raises GuardError if the job cannot start."""
        self.wait(0)  # also discards what is left of the attempt before
        launched = start_child(job, self.inbox, self.console, self._on_folder)
        attempt = launched.manifest.attempts[-1].number
        name = f"run {(job.run or launched.folder).id}" + f", attempt {attempt}" * (attempt > 1)
        self.console.info(
            f"{name}, node {job.node_info.number} of {job.node_info.count}"
            if job.node_info
            else name
        )

        from guard.supervisor.attempt import supervise  # not before the child has started

        return supervise(launched, self.inbox, self.console, self.show_progress)

    def announce(self, outcome: "Outcome", event: str, text: str, kind: str | None = None) -> None:
        """Tell the user what follows an attempt, and add it to the run's events."""
        self.console.warn(*(text if "\n" in text else f"{text}.").split("\n"))
        attempt = outcome.manifest.attempts[-1].number
        with suppress(OSError):
            RunWriter(outcome.run).append_event(new_event(attempt, event, text, kind))

    def wait(self, seconds: float) -> None:
        wait(self.inbox, seconds)

    @contextmanager
    def progress(self) -> Iterator[OnProgress]:
        """Yield a function for long work to report to, through which a signal ends that work."""

        def report(label: str, done_bytes: int, total_bytes: int) -> None:
            self.wait(0)
            show(label, done_bytes, total_bytes)

        with self.show_progress() as show:
            yield report

    @contextmanager
    def before_each_child(self, on_folder: OnFolder) -> Iterator[None]:
        """Within the block, `on_folder` is given each job's run before its child starts."""
        self._on_folder.append(on_folder)
        try:
            yield
        finally:
            self._on_folder.remove(on_folder)

    @property
    def asked_to_end(self) -> bool:
        """Whether someone has, even if a crash or a limit got there first."""
        return time.monotonic() < self.inbox.asked_until_s

    @property
    def told_to_stop(self) -> bool:
        """Whether guard stop was run, even if a signal got there first."""
        return self.inbox.told_to_stop

    def raise_if_asked_to_end(self) -> None:
        if self.asked_to_end:
            for_good = self.inbox.asked_until_s == float("inf")
            raise Interrupted(signal.SIGTERM if for_good else signal.SIGINT)

    def request(self, action: "Action", answer: "Callable[[Reply], None]") -> None:
        from guard.supervisor.control import ControlRequest

        self.inbox.post(ControlRequest(action, answer))

    def exit_as(self, outcome: "Outcome") -> NoReturn:
        if outcome.result.by_sigint:
            self.die_of(signal.SIGINT)
        self.console.flush()
        code = outcome.result.exit_code
        os._exit(125 if code is None else code)  # a thread may be stuck in a driver

    def die_of(self, number: signal.Signals) -> NoReturn:
        """Only dying of SIGINT ends the shell loop that called guard; exiting 130 does not."""
        self.console.flush()
        if number == signal.SIGINT:
            raise_unhandled(number)
        os._exit(128 + number)


def raise_unhandled(number: signal.Signals) -> None:
    """Let a signal that the session had taken over do to this process what it does by default."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


class _HeedingInbox(Inbox):
    asked_until_s = float("-inf")
    told_to_stop = False

    def take(self, timeout_s: float) -> object:
        message = super().take(timeout_s)
        number = message.number if isinstance(message, Signalled) else None
        # A control.Request is known by its field, as importing it would delay the start.
        self.told_to_stop |= getattr(message, "action", "").startswith(("stop", "kill"))
        if number == signal.SIGTERM or self.told_to_stop:
            self.asked_until_s = float("inf")
        elif number in ENDING_SIGNALS:
            self.asked_until_s = max(self.asked_until_s, time.monotonic() + _SIGNAL_FORGOTTEN_S)
        return message
