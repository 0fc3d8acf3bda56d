"""A card's temperature limits, and what stops a run on it. heat.py has what pauses one."""

from typing import NamedTuple

from guard.core.units import format_size
from guard.policy.limits import RESUME_BELOW_PAUSE_C, SHARED_RESUME_BELOW_PAUSE_C, vram_limit_bytes
from guard.policy.readings import Decision, Readings
from guard.runs.records import Gpu, Limits, Reason

_VRAM_WARNING_FRACTION = 0.85
_PAUSE_BELOW_SLOWDOWN_C, _PAUSE_BELOW_MAX_OPERATING_C = 5, 2
_ASSUMED_SLOWDOWN_C = 87  # for `auto` on a card that states none, which gives the defaults


class Temperatures(NamedTuple):
    pause_c: float | None
    resume_c: float | None
    abort_c: float | None


def temperatures(limits: Limits, gpu: Gpu) -> Temperatures:
    """The temperature limits for one card, with each `auto` resolved."""
    operating = gpu.max_operating_temperature_c
    slowdown = gpu.slowdown_temperature_c or operating or _ASSUMED_SLOWDOWN_C
    pause, resume, abort = (
        limits.gpu_pause_temp_c,
        limits.gpu_resume_temp_c,
        limits.gpu_abort_temp_c,
    )
    abort = slowdown if abort == "auto" else abort
    if pause == "auto":
        under_operating = (operating or slowdown) - _PAUSE_BELOW_MAX_OPERATING_C
        pause = min(min(slowdown, abort or slowdown) - _PAUSE_BELOW_SLOWDOWN_C, under_operating)
    if resume == "auto" or (pause and resume and resume >= pause):
        below_c = SHARED_RESUME_BELOW_PAUSE_C if limits.shares_gpu else RESUME_BELOW_PAUSE_C
        resume = pause and pause - below_c
    return Temperatures(pause, resume, abort)


class GpuPolicy:
    """Stops a run at the abort temperature, or at --max-vram."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        is_auto = "auto" in (self._limits.gpu_pause_temp_c, self._limits.gpu_abort_temp_c)
        for gpu in readings.gpus:
            if gpu.lost:
                decision.warnings[f"gpu_lost:{gpu.uuid}"] = (
                    f"{gpu_label(gpu)} no longer answers, and training on it may hang. The other "
                    "limits still hold; see dmesg, and --stall-timeout."
                )
            threshold_c = gpu.slowdown_temperature_c or gpu.max_operating_temperature_c
            if is_auto and threshold_c is None and gpu.temperature_c is not None:
                decision.warnings["gpu_no_threshold"] = (
                    f"the driver gives no temperature threshold for {gpu_label(gpu)}, so `auto` "
                    f"takes it to slow down at {_ASSUMED_SLOWDOWN_C} °C, as the defaults do."
                )
            self._decide_on_vram(gpu, decision)
            if reason := overheated(self._limits, gpu):
                decision.stop, decision.urgent = reason, True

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
    return Reason("gpu_temp", too_hot(gpu, abort), "Check its cooling, or see --gpu-abort-temp.")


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


def too_hot(gpu: Gpu, limit_c: float) -> str:
    return f"{gpu_label(gpu)} is at {gpu.temperature_c:g} °C (limit {limit_c:g})"


def gpu_label(gpu: Gpu) -> str:
    return f"GPU {gpu.uuid if gpu.index is None else gpu.index}"
