"""Holding a card at its temperature limit with short pauses.

A long pause wastes the time in which the card is cooler than it need be. A hold is a thermostat:
the run goes on until the card reads the limit, and is paused until the die has begun to cool. That
waits out any kernels that were queued. The die cools much faster than its heat sink, so each pause
is then drawn out by as much as lets the run go on for about `_RUN_S` before the next.

Jobs that share a card each have a hold, and all draw their pauses out by the same fixed time. If
each chose its own, the first to resume would heat the card again, and keep the others paused.
"""

from collections import deque

WINDOW_S = 30.0  # over which the duty is measured

_RUN_S = 1.5
_COOLED_C = 2  # under the limit, which shows that the card has stopped working
_GAIN = 0.3  # seconds of pause, for each second by which the last run fell short
_FIRST_EXTRA_S, _LONGEST_EXTRA_S = 0.5, 3.0
_COOLS_WITHIN_S = 4.0
_RUNAWAY_C = 2
_LETS_GO_AFTER_S = 60.0


class TemperatureHold:
    """Says when to pause. It is active from its first pause until none has been needed for long."""

    def __init__(self, *, shares_gpu: bool = False) -> None:
        self._gain = 0.0 if shares_gpu else _GAIN
        self.began_s: float | None = None  # None unless it is active
        self.resume_at_s: float | None = None  # in a pause, once the die has begun to cool
        self._paused_at_s: float | None = None
        self._resumed_at_s = float("-inf")
        self._extra_s = _FIRST_EXTRA_S
        self._pauses: deque[tuple[float, float]] = deque()  # the start and end of recent ones

    @property
    def is_pausing(self) -> bool:
        return self._paused_at_s is not None

    def advance(self, excess_c: float | None, now_s: float) -> None:
        """`excess_c` is how far the hottest card is over its limit, or None if that is unknown."""
        if self._paused_at_s is None:
            if excess_c is not None and excess_c >= 0:
                self._pause(now_s)
            elif now_s - self._resumed_at_s >= _LETS_GO_AFTER_S:
                self.began_s = None
            return
        if excess_c is None or excess_c >= 0:
            self.resume_at_s = None
        elif self.resume_at_s is None and excess_c <= -_COOLED_C:
            self.resume_at_s = now_s + self._extra_s
        if self.resume_at_s is not None and now_s >= self.resume_at_s:
            self.end_pause(now_s)

    def has_failed(self, excess_c: float | None, now_s: float) -> bool:
        """Whether short pauses are not enough, so that a long one must take over."""
        if self._paused_at_s is None:
            return False
        is_slow = self.resume_at_s is None and now_s - self._paused_at_s >= _COOLS_WITHIN_S
        return is_slow or (excess_c or 0) >= _RUNAWAY_C

    def end_pause(self, now_s: float) -> None:
        if self._paused_at_s is not None:
            self._pauses.append((self._paused_at_s, now_s))
            self._paused_at_s, self.resume_at_s, self._resumed_at_s = None, None, now_s
        while self._pauses and self._pauses[0][1] < now_s - WINDOW_S:
            self._pauses.popleft()

    def begin_again(self, now_s: float) -> None:
        """Call during any other pause, which says nothing of what the hold costs or needs."""
        if self.began_s is not None:
            self.began_s = self._resumed_at_s = now_s
        if self._paused_at_s is not None:
            self._paused_at_s = now_s

    def duty_fraction(self, now_s: float) -> float | None:
        """The share of recent time in which it let the run go on. None unless it is active."""
        if self.began_s is None:
            return None
        since_s = max(self.began_s, now_s - WINDOW_S)
        current = [] if self._paused_at_s is None else [(self._paused_at_s, now_s)]
        spans = (end_s - max(start_s, since_s) for start_s, end_s in (*self._pauses, *current))
        paused_s = sum(span_s for span_s in spans if span_s > 0)
        return round(1 - paused_s / max(now_s - since_s, _RUN_S + _FIRST_EXTRA_S), 2)

    def _pause(self, now_s: float) -> None:
        if self.began_s is None:
            self.began_s, self._extra_s = now_s, _FIRST_EXTRA_S
        else:
            short_s = max(-1.0, _RUN_S - (now_s - self._resumed_at_s))
            self._extra_s = min(max(0.0, self._extra_s + self._gain * short_s), _LONGEST_EXTRA_S)
        self._paused_at_s = now_s
