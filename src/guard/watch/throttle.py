"""Sleeping, and repeating a chore no more often than its cost allows."""

import os
import select
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager


class Wakeup:
    """Ends a sleep from any thread."""

    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._descriptor)  # it may be rung after its work is over

    def ring(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def wait(self, timeout_s: float, descriptor: int = -1) -> bool:
        """Sleep until it rings or `descriptor` is readable. True if it rang."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        if descriptor >= 0:
            poll.register(descriptor, select.POLLIN)
        rang = self._descriptor in dict(poll.poll(timeout_s * 1000))
        if rang:
            os.eventfd_read(self._descriptor)
        return rang


class Throttle:
    """Rests after each round for long enough that the chore takes `share` of a core.

    An `eager` one rests for at most half its age, so that a short run is still looked at often.
    """

    def __init__(
        self, *, share: float, shortest_s: float, longest_s: float = 3600.0, eager: bool = False
    ) -> None:
        self._share = share
        self._shortest_s = shortest_s
        self._longest_s = longest_s
        self._born_s = time.monotonic() if eager else float("-inf")
        self._spent_s = self._cost_s = 0.0
        self._rested_s = self.due_s = 0.0
        self._hastened = False

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_s

    @contextmanager
    def working(self) -> Iterator[None]:
        start_s = time.thread_time()
        try:
            yield
        finally:
            self._spent_s += time.thread_time() - start_s

    def rest(self, at_least_s: float = 0.0) -> None:
        self._cost_s, self._spent_s = self._spent_s, 0.0
        self._rested_s = time.monotonic()
        self.due_s = self._rested_s + max(at_least_s, self._interval_s())
        if self._hastened:  # in the middle of a round, which may have been past the news
            self._hastened = False
            self._bring_forward()

    def quicken(self, *, share: float, shortest_s: float) -> None:
        """Spend more from now on."""
        self._share = max(self._share, share)
        self._shortest_s = shortest_s
        self.due_s = min(self.due_s, self._rested_s + self._interval_s())

    def hasten(self) -> None:
        """Have the next round soon."""
        self._hastened = self._spent_s > 0
        self._bring_forward()

    def _bring_forward(self) -> None:
        self.due_s = min(self.due_s, self._rested_s + 10 * self._cost_s)

    def _interval_s(self) -> float:
        half_age_s = (self._rested_s - self._born_s) / 2
        return max(self._shortest_s, min(self._cost_s / self._share, self._longest_s, half_age_s))
