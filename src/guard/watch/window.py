"""Which file times fall within a run, though the wall clock may be set back under it."""

from guard.core import clock

_SECOND_NS = 10**9
_TICK_NS = 10**7  # the kernel dates files by a clock that lags by up to one tick


class Window:
    def __init__(self, started_at: str, until: str | None) -> None:
        self._started_ns = self.since_ns = clock.epoch_ns(started_at) - _TICK_NS
        self._until_ns = clock.epoch_ns(until) + 10**6 if until else None
        self._read: tuple[int, int] | None = None

    def follow(self, wall_ns: int, steady_ns: int) -> bool:
        """Take a reading of both clocks. True if the window had to be opened further back."""
        # With no earlier reading, allow for the moments before the tracker started.
        elapsed_ns = steady_ns - self._read[1] if self._read else _SECOND_NS
        expected_ns = self._read[0] + elapsed_ns - _TICK_NS if self._read else self.since_ns
        self._read = (wall_ns, steady_ns)
        earliest_ns = wall_ns - elapsed_ns - _TICK_NS
        if wall_ns >= expected_ns or earliest_ns >= self.since_ns or self._until_ns:
            return False
        self.since_ns = earliest_ns
        return True

    def holds(self, saved_ns: int, modified_ns: int) -> bool:
        if self._until_ns is not None and modified_ns > self._until_ns:
            return False
        # What is dated ahead of the clock, yet before the start, is from before it was set back.
        now_ns = self._read[0] if self._read else self._started_ns
        return saved_ns >= self.since_ns and not now_ns + _SECOND_NS < saved_ns < self._started_ns

    def may_come_to_hold(self, saved_ns: int) -> bool:
        """Whether a clock that was set back will pass this time again."""
        return self.since_ns <= saved_ns < self._started_ns
