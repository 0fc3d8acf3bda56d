"""A trainer's speed, time left and wait for data, from the steps that its agent reports."""

from collections import deque

from guard.runs.agent_reports import TrainerProgress

_WINDOW_S = 60.0
_LONG_PAUSE_S = 1.0
_MOSTLY, _ENOUGH_S, _ENOUGH_STEPS = 0.5, 10.0, 10  # to say that it mostly waits for data
_HANG_GAPS, _SHORTEST_HANG_S = 10, 20.0


class Pace:
    """Figures over the last minute of training. Each is None until it is known."""

    def __init__(self) -> None:
        self._samples: deque[TrainerProgress] = deque()
        self._pid: int | None = None
        self._paused_s = self._stepped_at_s = self._longest_gap_s = 0.0

    def add(self, pid: int, progress: TrainerProgress, active_s: float, paused_s: float) -> None:
        """`active_s` and `paused_s` are the attempt's so far. A hold is part of its speed."""
        samples = self._samples
        was_paused = paused_s - self._paused_s > _LONG_PAUSE_S
        if samples and pid == self._pid and progress.step == samples[-1].step:
            return
        if pid != self._pid or was_paused or (samples and progress.step < samples[-1].step):
            samples.clear()
        if self._pid is not None:
            self._longest_gap_s = max(self._longest_gap_s, active_s - self._stepped_at_s)
        samples.append(progress)
        while len(samples) > 2 and progress.at_s - samples[1].at_s >= _WINDOW_S:
            samples.popleft()
        self._pid, self._paused_s, self._stepped_at_s = pid, paused_s, active_s

    @property
    def steps_per_s(self) -> float | None:
        if not self._span_s:
            return None
        return float(f"{(self._samples[-1].step - self._samples[0].step) / self._span_s:.4g}")

    @property
    def eta_s(self) -> float | None:
        known = [(s.at_s, s.done_fraction) for s in self._samples if s.done_fraction is not None]
        if not known or known[-1][1] <= known[0][1]:
            return None
        (first_s, first), (last_s, last) = known[0], known[-1]
        return round(min(max(0.0, 1 - last) * (last_s - first_s) / (last - first), 1e11), 1)

    @property
    def data_wait_fraction(self) -> float | None:
        """None also for a script whose data does not come through a loader that the agent times."""
        if not self._span_s or not self._samples[-1].wait_s:
            return None
        return round(
            min(1.0, (self._samples[-1].wait_s - self._samples[0].wait_s) / self._span_s), 3
        )

    @property
    def mostly_waits_for_data(self) -> bool:
        if (
            self._span_s < _ENOUGH_S
            or self._samples[-1].step - self._samples[0].step < _ENOUGH_STEPS
        ):
            return False
        return (self.data_wait_fraction or 0.0) > _MOSTLY

    def has_ceased(self, active_s: float) -> bool:
        """Whether there has been no step for far longer than ever before."""
        longest_s = max(_SHORTEST_HANG_S, _HANG_GAPS * self._longest_gap_s)
        return bool(self._samples) and active_s - self._stepped_at_s > longest_s

    @property
    def _span_s(self) -> float:
        return max(0.0, self._samples[-1].at_s - self._samples[0].at_s) if self._samples else 0.0
