"""`Session`: this process as a supervisor, which runs attempts and then exits as the last did."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn, Self

from guard.core.progress import OnProgress, ShowProgress
from guard.process.terminal import fill_standard_streams
from guard.runs.writer import RunWriter, new_event
from guard.supervisor.console import Console
from guard.supervisor.inbox import Inbox, Interrupted
from guard.supervisor.job import Job
from guard.supervisor.messages import Action, ControlRequest, Reply
from guard.supervisor.start import OnFolder, start_child

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome


class Session:
    """Takes over the process's signals for good. Make only one, and before any thread starts.

    Importing numpy starts threads, so that must come after. Between attempts, a signal that would
    end a program raises Interrupted from `run`, `wait` and `progress`. Used as a context manager,
    the session lets that unwind the block, and then dies of the signal.

    `on_started` is given the run once each attempt is under way. It must not block.
    """

    def __init__(
        self,
        *,
        quiet: bool,
        progress: ShowProgress,
        stderr: int = 2,
        on_started: OnFolder = lambda _: None,
    ) -> None:
        fill_standard_streams()
        self._inbox, self.console = Inbox(), Console(quiet=quiet, stderr=stderr)
        self.show_progress, self._on_started = progress, on_started
        self._on_folder: list[OnFolder] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Interrupted):
            self.die_of(error.number)
        self.console.flush()

    def run(self, job: Job) -> "Outcome":
        """Run one attempt, for launch/run_job.py. Raises GuardError if the job cannot start."""
        self.wait(0)  # also discards the messages that the last attempt left
        started = start_child(job, self._inbox, self.console, self._on_folder)
        title = f"run {(job.run or started.folder).id}"
        if (attempt := started.manifest.attempts[-1].number) > 1:
            title += f", attempt {attempt}"
        if job.node_info:
            title += f", node {job.node_info.number} of {job.node_info.count}"
        if job.attachment:
            title += f", attached to process {job.attachment.process.pid}"
        self.console.info(title)

        from guard.supervisor.attempt import supervise  # not before the child has started

        return supervise(started, self._inbox, self.console, self.show_progress, self._on_started)

    def announce(self, outcome: "Outcome", event: str, text: str, kind: str | None = None) -> None:
        """Tell the user what happens after an attempt, and add that to the run's events."""
        self.console.warn(*(text if "\n" in text else f"{text}.").split("\n"))
        attempt = outcome.manifest.attempts[-1].number
        with suppress(OSError):
            RunWriter(outcome.run).append_event(new_event(attempt, event, text, kind))

    def wait(self, seconds: float) -> None:
        self._inbox.sleep(seconds)

    @contextmanager
    def progress(self) -> Iterator[OnProgress]:
        """Yield a progress callback for long work. It raises Interrupted when a signal has come."""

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
        """Whether a signal or `guard stop` has asked guard to end, whatever ended the attempt."""
        return self._inbox.asked_to_end_by is not None

    @property
    def told_to_stop(self) -> bool:
        """Whether `guard stop` was run, whatever ended the attempt."""
        return self._inbox.stop_requested

    def raise_if_asked_to_end(self) -> None:
        if number := self._inbox.asked_to_end_by:
            raise Interrupted(number)

    def request(self, action: Action, answer: Callable[[Reply], None]) -> None:
        """From any thread, ask of the running attempt what `guard stop` and the like would."""
        self._inbox.put_request(ControlRequest(action, answer))

    def exit_as(self, outcome: "Outcome") -> NoReturn:
        """End this process with the attempt's exit status."""
        if outcome.result.by_sigint:
            self.die_of(signal.SIGINT)
        code = outcome.result.exit_code
        self.exit_with(125 if code is None else code)

    def exit_with(self, code: int) -> NoReturn:
        self.console.flush()
        os._exit(code)  # a thread may be stuck in a driver

    def die_of(self, number: signal.Signals) -> NoReturn:
        """End this process as the signal would have.

        Only dying of SIGINT ends a shell loop that called guard; exiting with 130 does not.
        """
        self.console.flush()
        if number == signal.SIGINT:
            raise_unhandled(number)
        os._exit(128 + number)


def raise_unhandled(number: signal.Signals) -> None:
    """Let a signal that the session had taken over do to this process what it does by default."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
