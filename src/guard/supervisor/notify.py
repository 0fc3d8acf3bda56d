"""--notify, outside its worker: checking the URLs, and asking for a message to be sent.

A URL is a secret. It reaches the worker (guard/notifications) on stdin, and is in no message.
"""

import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from guard.core import jsonio
from guard.core.errors import UsageError
from guard.core.units import format_duration
from guard.process.worker import worker_command
from guard.runs.records import Event, Manifest
from guard.runs.run import RecordError, RunFolder
from guard.runs.writer import RunWriter, new_event

WARNING_KIND = "notify"
WAIT_S = 20.0  # for the worker, which then goes on alone
PATIENCE_S = 600.0  # a trouble that lasts this long needs a person

_PAUSES_ON_PURPOSE = ("user", "preempted")
_GRAVE_WARNINGS = ("diverged", "gpu_lost", "gpu_hung")


class Trouble(NamedTuple):
    """Why a run needs a person. Each kind is reported once."""

    kind: str
    text: str


class NotifyRequest(Struct, kw_only=True):
    """The worker's input. With no `run`, it only checks the URLs."""

    urls: list[str]
    run: str | None = None  # its folder
    manifest: Manifest | None = None  # where a full disk may have left the recorded one behind
    trouble: Trouble | None = None  # with none, it has ended
    sweep: str | None = None  # the message is about this sweep, of which `run` is one
    is_queued: bool = False  # its subscription in the queue decides what is sent, and where


def ask_worker(
    request: NotifyRequest,
    *,
    environment: Mapping[str, str] | None = None,
    on_started: Callable[[int], None] = lambda pid: None,
    wait_s: float | None = WAIT_S,
) -> str | None:
    """Returns what went wrong, if that is known within `wait_s`."""
    try:
        worker = subprocess.Popen(
            worker_command("notify"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a library's error may quote the URL
            env=environment,
            start_new_session=True,
        )
        on_started(worker.pid)
        problem = worker.communicate(jsonio.encode(request), wait_s)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        return None
    except OSError as error:
        return f"--notify cannot start its worker: {error.strerror}"
    if worker.returncode and not problem:
        return f"the worker for --notify exited with status {worker.returncode}"
    return problem.strip() or None


def check_urls(urls: list[str]) -> None:
    """Raise UsageError if apprise is missing, or does not accept one. Nothing is sent."""
    if urls and (problem := ask_worker(NotifyRequest(urls=urls))):
        raise UsageError(problem)


def notify_end(
    urls: list[str], run: RunFolder, manifest: Manifest, *, is_queued: bool
) -> str | None:
    """Report that the run has ended. Returns a warning, unless it has had that one already."""
    request = NotifyRequest(urls=urls, run=str(run.path), manifest=manifest, is_queued=is_queued)
    problem = ask_worker(request) if urls else None
    if problem is None or f"{problem}." in manifest.warnings:
        return None
    record_failure(run, problem)
    return f"{problem}."


def record_failure(run: RunFolder, problem: str) -> None:
    """Add a warning to the events of a run that has no supervisor."""
    with suppress(OSError, RecordError):
        attempt = len(run.read_manifest().attempts)
        RunWriter(run).append_event(new_event(attempt, "warning", f"{problem}.", WARNING_KIND))


class Alerts:
    """Reports a live run's troubles once they have lasted for `patience_s`. Nothing here blocks."""

    def __init__(
        self,
        urls: list[str],
        run: RunFolder,
        warn: Callable[[str], None],
        *,
        is_queued: bool,
        on_started: Callable[[int], None] = lambda pid: None,
        patience_s: float = PATIENCE_S,
    ) -> None:
        self._urls, self._run, self._warn, self._is_queued = urls, run, warn, is_queued
        self._on_started, self._patience_s = on_started, patience_s
        self._timers: dict[str, threading.Timer] = {}  # by the kind of trouble
        self._reported: set[str] = set()

    def on_event(self, event: Event, manifest: Manifest) -> None:
        if event.event in ("stopping", "ended"):
            self.close()
        elif event.event in ("paused", "parked", "resumed"):
            self._clear("pause")
            if event.event != "resumed" and event.kind not in _PAUSES_ON_PURPOSE:
                advice = (manifest.reason and manifest.reason.advice) or ""
                self.begin("pause", f"it is paused, as {event.message}. {advice}")
        elif event.event == "stacks":
            self._clear("hang")
            self.begin("hang", f"it seems to hang, as {event.message}.")
        elif event.event == "warning" and event.kind in _GRAVE_WARNINGS:
            # No event says that one of these has passed, so the message must not say that it lasts.
            self.begin(event.kind, event.message, lead="It goes on, {} after this warning")

    def begin(self, kind: str, text: str, lead: str = "For {} now") -> None:
        if self._urls and kind not in self._timers:
            trouble = Trouble(kind, f"{lead.format(format_duration(self._patience_s))}: {text}")
            timer = self._timers[kind] = threading.Timer(self._patience_s, self._report, [trouble])
            timer.daemon = True
            timer.start()

    def close(self) -> None:
        for kind in list(self._timers):
            self._clear(kind)

    def _clear(self, kind: str) -> None:
        if timer := self._timers.pop(kind, None):
            timer.cancel()

    def _report(self, trouble: Trouble) -> None:
        if trouble.kind in self._reported or (trouble.kind == "hang" and not self._still_hangs()):
            return
        self._reported.add(trouble.kind)
        request = NotifyRequest(
            urls=self._urls, run=str(self._run.path), trouble=trouble, is_queued=self._is_queued
        )
        if problem := ask_worker(request, on_started=self._on_started, wait_s=None):
            self._warn(f"{problem}.")

    def _still_hangs(self) -> bool:
        """No event says that steps have gone on, but the manifest then drops its `hang`."""
        with suppress(RecordError):
            manifest = self._run.read_manifest()
            return manifest.state == "running" and manifest.attempts[-1].hang is not None
        return False
