"""Parking a job so that another can have its cards, and bringing it back.

Either takes seconds, and so has a thread. A job is marked as parked from before it is asked to go
until after it is told to return, so that a daemon that is killed leaves none parked unawares.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from guard.core.errors import GuardError
from guard.daemon.log import log
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.runs.records import LIVE_STATES, Status
from guard.supervisor.control import Action, ask

_LEFT_ALONE_S = 300.0  # after a refusal, or a parking that turned out to help nobody
_CARD_SETTLES_S = 10.0  # until no reading of a card, such as its mean load, is still the job's


class Preemptor:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        # Each of these is by token.
        self._parking: dict[str, threading.Thread] = {}
        self._returning: dict[str, threading.Thread] = {}
        self._left_alone_until_s: dict[str, float] = {}
        self._in_vain: dict[str, list[str]] = {}  # cards that were emptied, and not yet used
        self._settled_at_s: dict[str, float] = {}

    def moving(self) -> set[str]:
        """The tokens of those on their way. Ask before reading the queue, which they change."""
        self._parking = {token: t for token, t in self._parking.items() if t.is_alive()}
        self._returning = {token: t for token, t in self._returning.items() if t.is_alive()}
        return {*self._parking, *self._returning}

    def may_park(self, entry: QueueEntry, start: JobStart, status: Status | None) -> bool:
        if start.token in self._parking:
            return True
        left_alone = time.monotonic() < self._left_alone_until_s.get(start.token, 0)
        # One that is parked already has lent its cards to its user.
        is_running = status is not None and status.state in ("running", "paused")
        return entry.preemptible and is_running and not (left_alone or start.parked)

    def park(self, entry: QueueEntry, start: JobStart, for_whom: str) -> None:
        if start.token not in self._parking:
            log(f"parking {entry.run_id}, for {for_whom}.")
            self._in_vain[start.token] = start.cards
            self._parking[start.token] = _in_background(lambda: self._park(entry, start))

    def confirm(self, entry: QueueEntry, start: JobStart) -> None:
        """An earlier daemon may have marked the job, and died before it asked."""

        def ask_again() -> None:
            with suppress(GuardError):
                _ask(entry, "park")

        self._parking[start.token] = _in_background(ask_again)

    def unpark(self, entry: QueueEntry, start: JobStart) -> None:
        if start.token in self._in_vain:
            if time.monotonic() < self._settled_at_s.get(start.token, 0):
                return
            del self._in_vain[start.token]
            self._left_alone_until_s[start.token] = time.monotonic() + _LEFT_ALONE_S
        self._returning[start.token] = _in_background(lambda: self._unpark(entry, start))

    def lent(self, cards: list[str]) -> None:
        self._in_vain = {t: own for t, own in self._in_vain.items() if not {*own} & {*cards}}

    def _park(self, entry: QueueEntry, start: JobStart) -> None:
        try:
            self._queue.amend_start(entry.run_id, start.token, parked=True)
            _ask(entry, "park")
            self._settled_at_s[start.token] = time.monotonic() + _CARD_SETTLES_S
        except (GuardError, OSError) as error:
            log(f"{entry.run_id} cannot be parked, and carries on: {str(error).rstrip('.')}.")
            self._left_alone_until_s[start.token] = time.monotonic() + _LEFT_ALONE_S
            self._unpark(entry, start, quietly=True)  # an ask that timed out may yet be obeyed

    def _unpark(self, entry: QueueEntry, start: JobStart, *, quietly: bool = False) -> None:
        with suppress(GuardError, OSError):  # it stays marked, and so is asked again
            status = entry.run.read_status()
            if status and status.state in LIVE_STATES and status.state != "stopping":
                _ask(entry, "unpark")
            self._queue.amend_start(entry.run_id, start.token, parked=False)
            if not quietly:
                log(f"{entry.run_id} has its cards back.")


def _ask(entry: QueueEntry, action: Action) -> None:
    attempts = entry.run.read_manifest().attempts
    if not attempts or attempts[-1].supervisor is None:
        raise GuardError("it has yet to start")
    ask(attempts[-1].supervisor, action)


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
