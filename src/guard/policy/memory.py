"""The limits on the run's RAM and on the machine's: --max-ram and --max-system-ram."""

from collections import deque
from typing import NamedTuple

from guard.core.units import GIB, MIB, format_size
from guard.policy.limits import reserve_bytes
from guard.policy.readings import Decision, MachineRam, Readings
from guard.runs.records import Limits, Reason

ROOM_TO_SAVE = 1.5  # during a stop, the run may hold this multiple of --max-ram
_SHORTAGE_TIMEOUT_S = 10.0  # then a run that caused the shortage is stopped
_HYSTERESIS_BYTES = 64 * MIB
_NOISE_BYTES = 32 * MIB
_RECENT_S = 2.0
_HISTORY_STEP_S = 600.0

# Sampling sleeps no longer than this growth would take to pass a limit. It needs a margin, since
# faster growth overshoots by a share of all the room: one thread with huge pages grew 33 GiB/s.
_RUN_GROWTH_BYTES_PER_S = 48 * GIB
# Every run pays for this one, and a pause that comes late still has the reserve to use up.
_MACHINE_GROWTH_BYTES_PER_S = 24 * GIB
_ALLOWED_OVERSHOOT_BYTES = 48 * MIB
_NEAR_BYTES = 2 * GIB


class _Shares(NamedTuple):
    """How much of the machine's RAM the run used at one time, and how much everything else did."""

    at_s: float
    run_bytes: int
    others_bytes: int


class MemoryPolicy:
    """Stops a run that is over its own limit, and pauses it while the machine is short of RAM.

    A pause frees nothing, so if the run's own growth caused the shortage, it is stopped too.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._short: tuple[float, Reason] | None = None  # since when, and why
        self._history: deque[_Shares] = deque(
            maxlen=6
        )  # since RAM was last plentiful; an hour at most
        self._recent: deque[_Shares] = deque(maxlen=2)

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        self._decide_for_run(readings, decision)
        if readings.machine:
            self._decide_for_machine(readings.machine, readings, now_s, decision)
        if self._short:
            decision.pause_reasons.append(self._short[1])

    def _decide_for_run(self, readings: Readings, decision: Decision) -> None:
        limit, ram = self._limits.max_ram_bytes, readings.ram
        if limit is None or ram is None:
            return
        if ram.at_least_bytes >= limit:
            held = format_size(ram.estimate_bytes)
            reason = Reason("ram", f"the run holds {held} of RAM (limit {format_size(limit)})")
            decision.stop = decision.stop or reason
            if ram.at_least_bytes >= limit * ROOM_TO_SAVE:
                decision.no_room = reason
        ceiling = limit * ROOM_TO_SAVE if readings.stopping else limit
        decision.confirm_ram = ram.at_least_bytes < ceiling <= ram.at_most_bytes

    def _decide_for_machine(
        self, machine: MachineRam, readings: Readings, now_s: float, decision: Decision
    ) -> None:
        reserve = reserve_bytes(self._limits, machine.total_bytes)
        if reserve is None:
            return
        if reason := machine_short(self._limits, machine):
            advice = "Resumes when there is room; see --max-system-ram."
            self._short = self._short or (now_s, Reason(reason.kind, reason.message, advice))
            if machine.available_bytes <= reserve / 3:
                decision.no_room = reason
        elif machine.available_bytes > reserve + _HYSTERESIS_BYTES:
            self._short = None
        if readings.ram is None:  # as while it is parked; then the run's share is unknown
            return
        run_bytes = readings.ram.estimate_bytes
        shares = _Shares(now_s, run_bytes, machine.used_bytes - run_bytes)
        if self._short is None:
            self._remember(shares, plenty=machine.available_bytes > 1.5 * reserve)
        elif now_s - self._short[0] >= _SHORTAGE_TIMEOUT_S and self._run_caused_it(shares):
            message = f"{self._short[1].message}, and this run's growth caused it"
            decision.stop = decision.stop or Reason("system_ram", message)

    def _remember(self, shares: _Shares, plenty: bool) -> None:
        if plenty:
            self._history.clear()
        if not self._history or shares.at_s - self._history[-1].at_s >= _HISTORY_STEP_S:
            self._history.append(shares)
        if not self._recent or shares.at_s - self._recent[-1].at_s >= _RECENT_S:
            self._recent.append(shares)

    def _run_caused_it(self, now: _Shares) -> bool:
        """Whether the run grew by more than everything else did, both over time and lately."""
        if not self._history:
            return False

        def lead_bytes(then: _Shares) -> int:
            return (now.run_bytes - then.run_bytes) - (now.others_bytes - then.others_bytes)

        grew = now.run_bytes - self._history[0].run_bytes > _NOISE_BYTES
        recent = self._recent[0]
        return grew and lead_bytes(self._history[0]) > 0 and lead_bytes(recent) > -_NOISE_BYTES


def machine_short(limits: Limits, machine: MachineRam) -> Reason | None:
    """A reason to pause, if the machine has less RAM available than it must keep."""
    reserve = reserve_bytes(limits, machine.total_bytes)
    if reserve is None or machine.available_bytes > reserve:
        return None
    return Reason(
        "system_ram",
        f"the machine is using {machine.used_bytes / machine.total_bytes:.0%} of its "
        f"{format_size(machine.total_bytes)} of RAM (limit {limits.max_system_ram_fraction:.0%})",
    )


def is_near_limit(limits: Limits, machine: MachineRam, ram_bytes: int) -> bool:
    """Whether RAM is past a limit, or close enough that a decision may soon depend on it."""
    if limits.max_ram_bytes and ram_bytes + _NEAR_BYTES > limits.max_ram_bytes:
        return True
    reserve = reserve_bytes(limits, machine.total_bytes)
    return reserve is not None and machine.available_bytes < reserve + _NEAR_BYTES


def safe_interval_s(limits: Limits, machine: MachineRam | None, ram_bytes: int | None) -> float:
    """How long the next reading can wait before the fastest growth could be well past a limit."""
    intervals_s = [float("inf")]
    if limits.max_ram_bytes and ram_bytes is not None:
        ceiling = limits.max_ram_bytes * (ROOM_TO_SAVE if ram_bytes > limits.max_ram_bytes else 1)
        room_bytes = max(0, ceiling - ram_bytes)
        intervals_s.append((room_bytes + _ALLOWED_OVERSHOOT_BYTES) / _RUN_GROWTH_BYTES_PER_S)
    if machine and (reserve := reserve_bytes(limits, machine.total_bytes)) is not None:
        room_bytes = max(machine.available_bytes - reserve * 2 / 3, reserve / 6)
        intervals_s.append((room_bytes + _ALLOWED_OVERSHOOT_BYTES) / _MACHINE_GROWTH_BYTES_PER_S)
    return min(intervals_s)
