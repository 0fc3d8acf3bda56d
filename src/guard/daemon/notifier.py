"""The messages for --notify that no job's own process can send."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from guard.core.errors import GuardError
from guard.daemon.log import log
from guard.daemon.queue import Queue, QueueEntry
from guard.daemon.records import was_cancelled
from guard.daemon.subscriptions import Subscription, Subscriptions, subscription_key
from guard.runs.records import Reason
from guard.runs.run import RecordError, RunFolder
from guard.supervisor.notify import PATIENCE_S, NotifyRequest, Trouble, ask_worker, record_failure


class Notifier:
    """Reports held jobs, a sweep's first failure, and an end that left no process to report it.

    A thread claims and sends one message at a time, so that a slow server delays no job.
    """

    def __init__(self, state: Path, patience_s: float = PATIENCE_S) -> None:
        self._subscriptions, self._patience_s = Subscriptions(Queue(state)), patience_s
        self._entries: list[QueueEntry] | None = None
        self._ended: set[str] = set()  # the keys that the thread has yet to claim
        self._failures: dict[str, tuple[float, RunFolder]] = {}  # by key: when it is due
        self._holds: set[tuple[str, ...]] = set()  # each cause, with the URLs that were told of it
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def tick(self, entries: list[QueueEntry]) -> None:
        """`entries` is the same list for as long as the queue is unchanged."""
        if entries is not self._entries:
            keys = self._subscriptions.all_keys()
            self._failures = {key: due for key, due in self._failures.items() if key in keys}
            if keys:
                self._note_failures(entries, keys)
                for key in keys - set(map(subscription_key, entries)) - self._ended:
                    self._ended.add(key)
                    self._tasks.put(partial(self._report_end, key))
            self._entries = entries
        for key, (due_s, run) in list(self._failures.items()):
            if time.monotonic() >= due_s:
                del self._failures[key]
                self._tasks.put(partial(self._report_failure, key, run))

    def on_held(self, entry: QueueEntry, reason: Reason) -> None:
        self._tasks.put(partial(self._report_hold, entry, reason))

    def _note_failures(self, entries: list[QueueEntry], keys: set[str]) -> None:
        """One is reported only if its sweep goes on for long. If not, the end's message has it."""
        left = {entry.run_id for entry in entries}
        for entry in self._entries or []:
            if entry.sweep and entry.start and entry.run_id not in left:
                key = subscription_key(entry)
                if key in keys and key not in self._failures and _failure(entry.run):
                    self._failures[key] = time.monotonic() + self._patience_s, entry.run

    def _serve(self) -> None:
        while True:
            try:
                self._tasks.get()()
            except (OSError, GuardError) as error:
                log(f"warning: --notify sent no message: {error}.")

    def _report_end(self, key: str) -> None:
        self._ended.discard(key)
        if subscription := self._subscriptions.claim_end(key):
            run = RunFolder(Path(subscription.run))
            with suppress(RecordError):  # it has been removed
                if subscription.sweep or not was_cancelled(run.read_manifest()):
                    _send(subscription, run, None)

    def _report_failure(self, key: str, run: RunFolder) -> None:
        if (text := _failure(run)) and (found := self._subscriptions.claim_trouble(key, "failure")):
            _send(found, run, Trouble("failure", text))

    def _report_hold(self, entry: QueueEntry, reason: Reason) -> None:
        """Many jobs may come after one run, and one message does for them all."""
        if subscription := self._subscriptions.claim_trouble(subscription_key(entry), "held"):
            cause = (reason.message, *subscription.urls)
            if cause not in self._holds:
                self._holds.add(cause)
                text = f"It is held: it {reason.message}. {reason.advice}"
                _send(subscription, entry.run, Trouble("held", text))


def _failure(run: RunFolder) -> str | None:
    with suppress(RecordError):
        manifest = run.read_manifest()
        if manifest.state in ("failed", "stopped", "lost") and manifest.reason:
            why = manifest.reason.message.rstrip(".")
            return f"Its sweep goes on, but this run ended as {manifest.state}: {why}."
    return None


def _send(subscription: Subscription, run: RunFolder, trouble: Trouble | None) -> None:
    request = NotifyRequest(
        urls=subscription.urls, run=str(run.path), trouble=trouble, sweep=subscription.sweep
    )
    if problem := ask_worker(request, environment=subscription.environment, wait_s=None):
        log(f"warning: {problem}.")
        record_failure(run, problem)
