"""Which file times fall within an attempt, even if the wall clock is set back meanwhile."""

from guard.core import clock

_SECOND_NS = 10**9
TICK_NS = 10**7  # the kernel dates files by a clock that lags by up to one tick


class AttemptWindow:
    """The time from an attempt's start to its end, `until`, which is None while it is live."""

    def __init__(self, started_at: str, until: str | None) -> None:
        self._started_ns = self.since_ns = clock.epoch_ns(started_at) - TICK_NS
        self._until_ns = clock.epoch_ns(until) + 10**6 if until else None
        self._last_reading: tuple[int, int] | None = None

    def read_clocks(self, wall_ns: int, steady_ns: int) -> bool:
        """Compare the wall clock with a steady one. True if it was set back, moving `since_ns`."""
        # With no earlier reading, allow for the moments before the tracker started.
        elapsed_ns = steady_ns - self._last_reading[1] if self._last_reading else _SECOND_NS
        expected_ns = (
            self._last_reading[0] + elapsed_ns - TICK_NS if self._last_reading else self.since_ns
        )
        self._last_reading = (wall_ns, steady_ns)
        earliest_ns = wall_ns - elapsed_ns - TICK_NS
        if wall_ns >= expected_ns or earliest_ns >= self.since_ns or self._until_ns:
            return False
        self.since_ns = earliest_ns
        return True

    def contains(self, saved_ns: int, modified_ns: int) -> bool:
        """Whether files saved at `saved_ns`, and modified at `modified_ns`, are this attempt's."""
        if self._until_ns is not None and modified_ns > self._until_ns:
            return False
        # A time that is ahead of the clock, yet before the start, predates the clock's step back.
        now_ns = self._last_reading[0] if self._last_reading else self._started_ns
        return saved_ns >= self.since_ns and not now_ns + _SECOND_NS < saved_ns < self._started_ns

    def may_contain_later(self, saved_ns: int) -> bool:
        """Whether this time precedes the attempt, but the set-back clock will pass it again."""
        return self.since_ns <= saved_ns < self._started_ns
