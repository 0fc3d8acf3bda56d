"""Parking a job so that one of higher priority can use its cards, and unparking it afterwards.

Both take seconds, so each runs on a thread. The queue marks a job as parked from before the request
to park until after the request to unpark, so the next daemon knows of every parked job even if this
one is killed.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from guard.core.errors import GuardError
from guard.daemon.log import log
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.runs.records import LIVE_STATES, Status
from guard.supervisor.control import ask
from guard.supervisor.messages import Action

_RETRY_AFTER_S = 300.0  # before parking a job again that refused, or whose cards went unused
_READINGS_STALE_S = 10.0  # how long readings such as a card's mean load still show a parked job


class Preemptor:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        # All keyed by the token of the job's start.
        self._parking: dict[str, threading.Thread] = {}
        self._unparking: dict[str, threading.Thread] = {}
        self._exempt_until_s: dict[str, float] = {}
        self._unused_cards: dict[str, list[str]] = {}  # freed by parking, and given to no job yet
        self._readings_fresh_at_s: dict[str, float] = {}

    def in_progress(self) -> set[str]:
        """The tokens of jobs being parked or unparked. Call this before reading the queue."""
        self._parking = {token: t for token, t in self._parking.items() if t.is_alive()}
        self._unparking = {token: t for token, t in self._unparking.items() if t.is_alive()}
        return {*self._parking, *self._unparking}

    def may_park(self, entry: QueueEntry, start: JobStart, status: Status | None) -> bool:
        if start.token in self._parking:
            return True
        is_exempt = time.monotonic() < self._exempt_until_s.get(start.token, 0)
        # If the user has parked a job, its cards are free for the user, not for the queue.
        is_running = status is not None and status.state in ("running", "paused")
        return entry.preemptible and is_running and not (is_exempt or start.parked)

    def park(self, entry: QueueEntry, start: JobStart, for_whom: str) -> None:
        if start.token not in self._parking:
            log(f"parking {entry.run_id}, for {for_whom}.")
            self._unused_cards[start.token] = start.cards
            self._parking[start.token] = _in_background(lambda: self._park(entry, start))

    def repeat_park(self, entry: QueueEntry, start: JobStart) -> None:
        """Ask a job that is marked as parked to park, in case a daemon died before asking."""

        def request_again() -> None:
            with suppress(GuardError):
                _request(entry, "park")

        self._parking[start.token] = _in_background(request_again)

    def unpark(self, entry: QueueEntry, start: JobStart) -> None:
        """Unpark the job. If no job has used its cards, first wait for fresh readings of them."""
        if start.token in self._unused_cards:
            if time.monotonic() < self._readings_fresh_at_s.get(start.token, 0):
                return
            del self._unused_cards[start.token]
            self._exempt_until_s[start.token] = time.monotonic() + _RETRY_AFTER_S
        self._unparking[start.token] = _in_background(lambda: self._unpark(entry, start))

    def mark_used(self, cards: list[str]) -> None:
        """Note that a job has started on these cards, so that parking another was of use."""
        self._unused_cards = {
            t: own for t, own in self._unused_cards.items() if not {*own} & {*cards}
        }

    def _park(self, entry: QueueEntry, start: JobStart) -> None:
        try:
            self._queue.amend_start(entry.run_id, start.token, parked=True)
            _request(entry, "park")
            self._readings_fresh_at_s[start.token] = time.monotonic() + _READINGS_STALE_S
        except (GuardError, OSError) as error:
            log(f"{entry.run_id} cannot be parked, and carries on: {str(error).rstrip('.')}.")
            self._exempt_until_s[start.token] = time.monotonic() + _RETRY_AFTER_S
            self._unpark(entry, start, quietly=True)  # a timed-out request may still be obeyed

    def _unpark(self, entry: QueueEntry, start: JobStart, *, quietly: bool = False) -> None:
        with suppress(GuardError, OSError):  # it stays marked as parked, so this is retried
            status = entry.run.read_status()
            if status and status.state in LIVE_STATES and status.state != "stopping":
                _request(entry, "unpark")
            self._queue.amend_start(entry.run_id, start.token, parked=False)
            if not quietly:
                log(f"{entry.run_id} has its cards back.")


def _request(entry: QueueEntry, action: Action) -> None:
    attempts = entry.run.read_manifest().attempts
    if not attempts or attempts[-1].supervisor is None:
        raise GuardError("it has yet to start")
    ask(attempts[-1].supervisor, action)


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
