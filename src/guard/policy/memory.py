"""The limits on the run's RAM and on the machine's."""

from collections import deque
from typing import NamedTuple

from guard.core.units import GIB, MIB, format_size
from guard.policy.limits import reserve_bytes
from guard.policy.readings import Decision, Machine, Readings
from guard.runs.records import Limits, Reason

ROOM_TO_SAVE = 1.5  # of --max-ram, during a stop
_TIMEOUT_S = 10.0
_RELIEF_BYTES = 64 * MIB  # beyond the limit, so that a pause does not flap
_NOISE_BYTES = 32 * MIB
_RECENT_S = 2.0
_CLIMB_STEP_S = 600.0

# One thread with huge pages grew 11.7 GiB/s. Sampling sleeps no longer than that would take.
_FASTEST_GROWTH_BYTES_PER_S = 12 * GIB
_ALLOWED_OVERSHOOT_BYTES = 48 * MIB


class _Split(NamedTuple):
    """Who was using the machine's RAM."""

    at_s: float
    run_bytes: int
    others_bytes: int


class MemoryPolicy:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._short: tuple[float, Reason] | None = None  # since when, and why
        self._climb: deque[_Split] = deque(maxlen=6)  # since there was plenty, or for an hour
        self._recent: deque[_Split] = deque(maxlen=2)

    def decide(self, readings: Readings, now_s: float, stopping: bool, decision: Decision) -> None:
        self._judge_run(readings, stopping, decision)
        if readings.machine:
            self._judge_machine(readings.machine, readings, now_s, decision)
        if self._short:
            decision.pause_reasons.append(self._short[1])

    def _judge_run(self, readings: Readings, stopping: bool, decision: Decision) -> None:
        limit, ram = self._limits.max_ram_bytes, readings.ram
        if limit is None or ram is None:
            return
        if ram.at_least_bytes >= limit:
            held = format_size(ram.estimate_bytes)
            reason = Reason("ram", f"the run holds {held} of RAM (limit {format_size(limit)})")
            decision.stop = decision.stop or reason
            if ram.at_least_bytes >= limit * ROOM_TO_SAVE:
                decision.no_room = reason
        ceiling = limit * ROOM_TO_SAVE if stopping else limit
        decision.confirm_ram = ram.at_least_bytes < ceiling <= ram.at_most_bytes

    def _judge_machine(
        self, machine: Machine, readings: Readings, now_s: float, decision: Decision
    ) -> None:
        reserve = reserve_bytes(self._limits, machine.total_bytes)
        if reserve is None:
            return
        if reason := machine_short(self._limits, machine):
            advice = "Resumes when there is room; see --max-system-ram."
            self._short = self._short or (now_s, Reason(reason.kind, reason.message, advice))
            if machine.available_bytes <= reserve / 3:
                decision.no_room = reason
        elif machine.available_bytes > reserve + _RELIEF_BYTES:
            self._short = None
        if readings.ram is None:  # as while it is parked: whose the memory is cannot be told
            return
        run_bytes = readings.ram.estimate_bytes
        split = _Split(now_s, run_bytes, machine.used_bytes - run_bytes)
        if self._short is None:
            self._remember(split, plenty=machine.available_bytes > 1.5 * reserve)
        elif now_s - self._short[0] >= _TIMEOUT_S and self._run_caused_it(split):
            message = f"{self._short[1].message}, and this run's growth caused it"
            decision.stop = decision.stop or Reason("system_ram", message)

    def _remember(self, split: _Split, plenty: bool) -> None:
        if plenty:
            self._climb.clear()
        if not self._climb or split.at_s - self._climb[-1].at_s >= _CLIMB_STEP_S:
            self._climb.append(split)
        if not self._recent or split.at_s - self._recent[-1].at_s >= _RECENT_S:
            self._recent.append(split)

    def _run_caused_it(self, now: _Split) -> bool:
        """Whether the run made most of the climb, and nobody else gave the last push."""
        if not self._climb:
            return False

        def lead_bytes(then: _Split) -> int:
            return (now.run_bytes - then.run_bytes) - (now.others_bytes - then.others_bytes)

        grew = now.run_bytes - self._climb[0].run_bytes > _NOISE_BYTES
        recent = self._recent[0]
        return grew and lead_bytes(self._climb[0]) > 0 and lead_bytes(recent) > -_NOISE_BYTES


def machine_short(limits: Limits, machine: Machine) -> Reason | None:
    reserve = reserve_bytes(limits, machine.total_bytes)
    if reserve is None or machine.available_bytes > reserve:
        return None
    return Reason(
        "system_ram",
        f"the machine is using {machine.used_bytes / machine.total_bytes:.0%} of its "
        f"{format_size(machine.total_bytes)} of RAM (limit {limits.max_system_ram_fraction:.0%})",
    )


def safe_interval_s(limits: Limits, machine: Machine | None, ram_bytes: int | None) -> float:
    """How long RAM may go unwatched before the fastest growth could be well past a threshold."""
    rooms = [float("inf")]
    if limits.max_ram_bytes and ram_bytes is not None:
        ceiling = limits.max_ram_bytes * (ROOM_TO_SAVE if ram_bytes > limits.max_ram_bytes else 1)
        rooms.append(max(0, ceiling - ram_bytes))
    if machine and (reserve := reserve_bytes(limits, machine.total_bytes)) is not None:
        rooms.append(max(machine.available_bytes - reserve * 2 / 3, reserve / 6))
    return (min(rooms) + _ALLOWED_OVERSHOOT_BYTES) / _FASTEST_GROWTH_BYTES_PER_S
