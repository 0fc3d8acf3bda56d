"""Pausing a run for heat: that of its cards, and that of the CPU and board."""

from collections import defaultdict

from guard.policy.gpu import gpu_label, temperatures, too_hot
from guard.policy.limits import RESUME_BELOW_PAUSE_C
from guard.policy.readings import Decision, Holding, Readings
from guard.policy.temperature_hold import WINDOW_S, TemperatureHold
from guard.runs.records import Gpu, Limits, Reason

# A die cools 9 °C within 0.5 s of a pause and regains it within 1 s: hysteresis alone would flap.
_SHORTEST_PAUSE_S = 5.0
_OFTEN_PAUSED = 5
_POWER_STEP_W = 5


class LongPauses:
    """For each thing that can be too hot, the pause that lasts until it has cooled."""

    def __init__(self) -> None:
        self.count = 0
        self.current: dict[str, tuple[float, Reason]] = {}  # since when, and why

    def begin(self, key: str, now_s: float, reason: Reason) -> None:
        self.count += key not in self.current
        self.current.setdefault(key, (now_s, reason))

    def end_if_over(self, key: str, now_s: float) -> None:
        """Call when it is at or under its resume temperature."""
        if key in self.current and now_s - self.current[key][0] >= _SHORTEST_PAUSE_S:
            del self.current[key]

    def reasons(self) -> list[Reason]:
        return [reason for _, reason in self.current.values()]


class CpuHeatPolicy:
    """Pauses a run while the CPU or the board is at --cpu-pause-temp."""

    def __init__(self, limits: Limits) -> None:
        self._pause_c, self._pauses = limits.cpu_pause_temp_c, LongPauses()

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        if self._pause_c is None or readings.heat is None:
            return
        resume_c = self._pause_c - RESUME_BELOW_PAUSE_C
        parts = {"the CPU": readings.heat.cpu_c, "the board": readings.heat.board_c}
        known = {part: degrees for part, degrees in parts.items() if degrees is not None}
        if not known:
            decision.warnings["unenforced:cpu-pause-temp"] = (
                "--cpu-pause-temp cannot be enforced: hwmon gives no temperature of the CPU or the "
                "board. The run carries on."
            )
        for part, degrees in known.items():
            if degrees >= self._pause_c:
                message = f"{part} is at {degrees:g} °C (limit {self._pause_c:g})"
                advice = f"Resumes at {resume_c:g} °C; see --cpu-pause-temp."
                self._pauses.begin(part, now_s, Reason("cpu_temp", message, advice))
            elif degrees <= resume_c:
                self._pauses.end_if_over(part, now_s)
        decision.pause_reasons += self._pauses.reasons()


class GpuHeatPolicy:
    """Pauses a run while a card is at --gpu-pause-temp.

    The first pause is a long one. It shows that the card cannot run flat out, so from then on a
    `TemperatureHold` has the first try.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self._pauses = limits, LongPauses()
        self._hold = TemperatureHold(shares_gpu=limits.shares_gpu)
        self._hottest: Gpu | None = None  # as it was when a short pause last began
        self._energy_j = defaultdict[str, float](float)  # by UUID, since the hold began
        self._decided_at_s = 0.0

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        pauses = self._pauses
        if readings.gpus:  # a card that the run turns out not to use no longer pauses it
            uuids = {gpu.uuid for gpu in readings.gpus}
            pauses.current = {k: pause for k, pause in pauses.current.items() if k in uuids}
        if readings.is_paused:  # first, as guard itself may have been suspended until now
            self._hold.begin_again(now_s)
        excesses = []
        for gpu in readings.gpus:
            pause_c, resume_c, _ = temperatures(self._limits, gpu)
            if gpu.temperature_c is not None and pause_c is not None and resume_c is not None:
                excesses.append((gpu.temperature_c - pause_c, gpu))
                if gpu.temperature_c <= resume_c:
                    pauses.end_if_over(gpu.uuid, now_s)
        # No short pause can cool a card that gets hot while the run is paused anyway.
        may_hold = self._limits.gpu_hold and (self._hold.is_pausing or not readings.is_paused)
        if may_hold and pauses.count and readings.gpus and not pauses.current:
            self._advance_hold(excesses, now_s)
        else:
            self._hold.end_pause(now_s)
            for gpu in (gpu for excess_c, gpu in excesses if excess_c >= 0):
                self._begin_long_pause(gpu, now_s)
                if pauses.count >= _OFTEN_PAUSED and (advice := self._advice_on_auto(gpu)):
                    text = f"heat has paused the run {pauses.count} times. {advice}"
                    decision.warnings["gpu_often_paused"] = text
        decision.pause_reasons += pauses.reasons()
        self._describe_hold(readings, now_s, decision)

    def _advance_hold(self, excesses: list[tuple[float, Gpu]], now_s: float) -> None:
        excess_c, gpu = max(excesses, key=lambda pair: pair[0], default=(None, None))
        if excess_c is not None and excess_c >= 0:
            self._hottest = gpu
        self._hold.advance(excess_c, now_s)
        if self._hottest and self._hold.has_failed(excess_c, now_s):
            self._hold.end_pause(now_s)
            self._begin_long_pause(self._hottest, now_s)

    def _begin_long_pause(self, gpu: Gpu, now_s: float) -> None:
        pause_c, resume_c, _ = temperatures(self._limits, gpu)
        advice = f"Resumes at {resume_c:g} °C; see --gpu-pause-temp."
        self._pauses.begin(gpu.uuid, now_s, Reason("gpu_temp", too_hot(gpu, pause_c or 0), advice))

    def _describe_hold(self, readings: Readings, now_s: float, decision: Decision) -> None:
        if is_paused := readings.is_paused or bool(self._pauses.current):
            self._hold.begin_again(now_s)
            self._energy_j.clear()
        hold, gpu, duty = self._hold, self._hottest, self._hold.duty_fraction(now_s)
        passed_s, self._decided_at_s = now_s - self._decided_at_s, now_s
        if gpu is None or duty is None or hold.began_s is None:
            self._energy_j.clear()
            return
        held_s = now_s - hold.began_s
        for card in readings.gpus:
            self._energy_j[card.uuid] += (card.power_w or 0) * min(passed_s, held_s)
        what = f"{gpu_label(gpu)} at {temperatures(self._limits, gpu).pause_c:g} °C"
        decision.holding = Holding(
            what, None if is_paused else duty, hold.is_pausing, hold.resume_at_s
        )
        if held_s >= WINDOW_S and duty < 1:
            cost = f"holding {what} pauses the run for {1 - duty:.0%} of the time."
            power = _advice_on_power(gpu, self._energy_j[gpu.uuid] / held_s)
            parts = (cost, power, self._advice_on_auto(gpu))
            decision.warnings["gpu_hold"] = " ".join(filter(None, parts))

    def _advice_on_auto(self, gpu: Gpu) -> str | None:
        built_for_c = gpu.max_operating_temperature_c or gpu.slowdown_temperature_c
        auto_c = temperatures(Limits(gpu_pause_temp_c="auto"), gpu).pause_c or 0
        if built_for_c is None or auto_c <= (temperatures(self._limits, gpu).pause_c or 0):
            return None
        return (
            f"{gpu_label(gpu)} is built for up to {built_for_c:g} °C, and with "
            f"--gpu-pause-temp auto it could run at {auto_c:g} °C."
        )


def _advice_on_power(gpu: Gpu, mean_w: float) -> str | None:
    """The mean power under a hold is what its cooling can carry away."""
    if gpu.min_power_limit_w is None or gpu.index is None or not mean_w:
        return None
    limit_w = max(mean_w // _POWER_STEP_W * _POWER_STEP_W, gpu.min_power_limit_w)
    command = f"sudo nvidia-smi -i {gpu.index} -pl {limit_w:g}"
    return f"A power limit should cost less speed for the same heat: `{command}`."
