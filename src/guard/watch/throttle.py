"""A sleep that another thread can end, and a schedule that caps a repeated task's CPU use."""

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
        weakref.finalize(self, os.close, self._descriptor)  # not sooner: a late wake() must work

    def wake(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def wait(self, timeout_s: float, descriptor: int = -1) -> bool:
        """Sleep until `wake`, the timeout, or `descriptor` is readable. False at the timeout."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        if descriptor >= 0:
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(timeout_s * 1000))
        if self._descriptor in ready:
            os.eventfd_read(self._descriptor)
        return bool(ready)


class Throttle:
    """Spaces out the rounds of a task so that it takes `share` of a core.

    An `eager` one waits at most half its own age, so that a short run is still checked often.
    """

    def __init__(
        self, *, share: float, shortest_s: float, longest_s: float = 3600.0, eager: bool = False
    ) -> None:
        self._share = share
        self._shortest_s = shortest_s
        self._longest_s = longest_s
        self._created_s = time.monotonic() if eager else float("-inf")
        self._spent_s = self._cost_s = 0.0
        self._ended_s = self.due_s = 0.0
        self._wanted_soon = False

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_s

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Count this thread's CPU time in the block towards the current round."""
        start_s = time.thread_time()
        try:
            yield
        finally:
            self._spent_s += time.thread_time() - start_s

    def schedule_next(self, at_least_s: float = 0.0) -> None:
        """End the round, and set `due_s` by what it cost."""
        self._cost_s, self._spent_s = self._spent_s, 0.0
        self._ended_s = time.monotonic()
        self.due_s = self._ended_s + max(at_least_s, self._interval_s())
        if self._wanted_soon:  # asked for during this round, which may have missed the change
            self._wanted_soon = False
            self._bring_forward()

    def speed_up(self, *, share: float, shortest_s: float) -> None:
        """Allow a larger share and a shorter interval from now on."""
        self._share = max(self._share, share)
        self._shortest_s = shortest_s
        self.due_s = min(self.due_s, self._ended_s + self._interval_s())

    def run_soon(self) -> None:
        """Bring the next round forward, to ten times the cost of the last."""
        self._wanted_soon = self._spent_s > 0
        self._bring_forward()

    def _bring_forward(self) -> None:
        self.due_s = min(self.due_s, self._ended_s + 10 * self._cost_s)

    def _interval_s(self) -> float:
        half_age_s = (self._ended_s - self._created_s) / 2
        return max(self._shortest_s, min(self._cost_s / self._share, self._longest_s, half_age_s))
