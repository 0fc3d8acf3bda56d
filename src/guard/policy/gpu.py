"""The limits on temperature and VRAM."""

from typing import NamedTuple

from guard.core.units import format_size
from guard.policy.limits import RESUME_BELOW_PAUSE_C, vram_limit_bytes
from guard.policy.readings import Decision, Readings
from guard.runs.records import Gpu, Limits, Reason

# A die cools 9 °C within 0.5 s of a pause and regains it within 1 s: hysteresis alone would flap.
_SHORTEST_PAUSE_S = 5.0
_OFTEN_PAUSED = 5
_VRAM_WARNING_FRACTION = 0.85
_PAUSE_BELOW_SLOWDOWN_C = 5
_ASSUMED_SLOWDOWN_C = 87  # for `auto` on a card that states none, which gives the defaults


class Temperatures(NamedTuple):
    pause_c: float | None
    resume_c: float | None
    abort_c: float | None


def temperatures(limits: Limits, gpu: Gpu) -> Temperatures:
    """The temperature limits for one card, with each `auto` resolved."""
    slowdown = gpu.slowdown_temperature_c or _ASSUMED_SLOWDOWN_C
    pause, resume, abort = (
        limits.gpu_pause_temp_c,
        limits.gpu_resume_temp_c,
        limits.gpu_abort_temp_c,
    )
    pause = slowdown - _PAUSE_BELOW_SLOWDOWN_C if pause == "auto" else pause
    if resume == "auto" or (pause and resume and resume >= pause):
        resume = pause and pause - RESUME_BELOW_PAUSE_C
    return Temperatures(pause, resume, slowdown if abort == "auto" else abort)


class GpuPolicy:
    """Pauses a run while a card is hot, and stops it at the abort temperature or at --max-vram."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._hot: dict[str, tuple[float, Reason]] = {}  # by UUID: since when, and why
        self._pauses = 0

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        if readings.gpus:  # a card that the run turns out not to use no longer pauses it
            self._hot = {g.uuid: self._hot[g.uuid] for g in readings.gpus if g.uuid in self._hot}
        for gpu in readings.gpus:
            if gpu.lost:
                decision.warnings[f"gpu_lost:{gpu.uuid}"] = (
                    f"{gpu_label(gpu)} no longer answers, and training on it may hang. The other "
                    "limits still hold; see dmesg, and --stall-timeout."
                )
            self._decide_on_vram(gpu, decision)
            self._decide_on_temperature(gpu, now_s, decision)
        decision.pause_reasons += [reason for _, reason in self._hot.values()]

    def _decide_on_temperature(self, gpu: Gpu, now_s: float, decision: Decision) -> None:
        temperature_c = gpu.temperature_c
        if temperature_c is None:
            return
        if reason := overheated(self._limits, gpu):
            decision.stop, decision.urgent = reason, True
        pause, resume, _ = temperatures(self._limits, gpu)
        if pause is None or resume is None:
            return
        if gpu.uuid in self._hot:
            if temperature_c <= resume and now_s - self._hot[gpu.uuid][0] >= _SHORTEST_PAUSE_S:
                del self._hot[gpu.uuid]
        elif temperature_c >= pause:
            advice = f"Resumes at {resume:g} °C; see --gpu-pause-temp."
            self._hot[gpu.uuid] = now_s, Reason("gpu_temp", _too_hot(gpu, pause), advice)
            self._pauses += 1
            self._suggest_auto(gpu, pause, decision)

    def _suggest_auto(self, gpu: Gpu, pause_c: float, decision: Decision) -> None:
        auto_c = temperatures(Limits(gpu_pause_temp_c="auto"), gpu).pause_c or 0
        if self._pauses >= _OFTEN_PAUSED and gpu.slowdown_temperature_c and auto_c > pause_c:
            decision.warnings["gpu_often_paused"] = (
                f"heat has paused the run {self._pauses} times, but {gpu_label(gpu)} is built for "
                f"up to {gpu.slowdown_temperature_c:g} °C. With --gpu-pause-temp auto it would "
                f"pause at {auto_c:g} °C."
            )

    def _decide_on_vram(self, gpu: Gpu, decision: Decision) -> None:
        total, held = gpu.vram_total_bytes, gpu.vram_bytes
        limit = vram_limit_bytes(self._limits, total)
        if held is None:
            return
        holds = f"the run holds {format_size(held)} of VRAM on {gpu_label(gpu)}"
        if limit and held >= limit:
            decision.stop = decision.stop or Reason("vram", f"{holds} (limit {format_size(limit)})")
        elif not limit and total and held >= _VRAM_WARNING_FRACTION * total:
            decision.warnings["vram_high"] = (
                f"{holds}, {held / total:.0%} of it. It carries on; see --max-vram."
            )


def overheated(limits: Limits, gpu: Gpu) -> Reason | None:
    """A reason to stop, if the card has reached the abort temperature."""
    abort = temperatures(limits, gpu).abort_c
    if abort is None or gpu.temperature_c is None or gpu.temperature_c < abort:
        return None
    return Reason("gpu_temp", _too_hot(gpu, abort), "Check its cooling, or see --gpu-abort-temp.")


def unenforceable(limits: Limits, asked: set[str], gpus: list[Gpu]) -> dict[str, str]:
    """A warning, by kind, for each GPU option in `asked` that the readings cannot enforce."""
    answering = [gpu for gpu in gpus if not gpu.lost]
    causes = dict.fromkeys(asked, "guard sees no GPU") if not gpus else {}
    for gpu in answering:
        if gpu.temperature_c is None:
            causes |= dict.fromkeys(asked - {"max-vram"}, f"{gpu_label(gpu)} tells no temperature")
        if gpu.vram_bytes is None or (limits.max_vram_fraction and not gpu.vram_total_bytes):
            cause = f"{gpu_label(gpu)} does not tell how much of its memory is this run's"
            causes |= dict.fromkeys(asked & {"max-vram"}, cause)
    return {
        f"unenforced:{name}": f"--{name} cannot be enforced: {cause}. The run carries on."
        for name, cause in sorted(causes.items())
    }


def _too_hot(gpu: Gpu, limit_c: float) -> str:
    return f"{gpu_label(gpu)} is at {gpu.temperature_c:g} °C (limit {limit_c:g})"


def gpu_label(gpu: Gpu) -> str:
    return f"GPU {gpu.uuid if gpu.index is None else gpu.index}"
