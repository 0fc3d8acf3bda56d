"""The limits on time: --max-pause, --timeout and --stall-timeout."""

from guard.core.units import format_duration
from guard.policy.readings import Decision, Readings
from guard.runs.records import Limits, Reason

_MAX_PAUSE_WITH_RANKS_S = 8 * 60.0  # NCCL's collectives time out after 10 min, paused or not


class TimeoutPolicy:
    """Stops a run that has been paused, running or silent for too long."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._paused_since_s: float | None = None

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        too_long = self._paused_too_long(readings, now_s, decision.pause_reasons)
        decision.stop = decision.stop or too_long or self._out_of_time(readings)

    def _paused_too_long(
        self, readings: Readings, now_s: float, pause_reasons: list[Reason]
    ) -> Reason | None:
        if not pause_reasons or readings.paused_by_hand:
            self._paused_since_s = None
            return None
        if self._paused_since_s is None:
            self._paused_since_s = now_s
        longest = self._limits.max_pause_s
        if longest == "auto":
            longest = _MAX_PAUSE_WITH_RANKS_S if readings.several_ranks else None
        if longest is None or now_s - self._paused_since_s < longest:
            return None
        message = f"{pause_reasons[0].message}, and the pause reached {format_duration(longest)}"
        return Reason(pause_reasons[0].kind, message, "See --max-pause.")

    def _out_of_time(self, readings: Readings) -> Reason | None:
        timeout, stall = self._limits.timeout_s, self._limits.stall_timeout_s
        if timeout and readings.active_s >= timeout:
            return Reason("timeout", f"the run reached its --timeout of {format_duration(timeout)}")
        if stall and readings.silent_s >= stall:
            return Reason("stall", f"no output, metric or checkpoint for {format_duration(stall)}")
        return None
