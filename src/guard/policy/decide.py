"""The list of policies that a run is held to, and the check of the machine before a run starts."""

from typing import Protocol

from guard.policy.disk import DiskPolicy
from guard.policy.gpu import GpuPolicy, overheated
from guard.policy.heat import CpuHeatPolicy, GpuHeatPolicy
from guard.policy.memory import MemoryPolicy, machine_short
from guard.policy.readings import Decision, Readings
from guard.policy.timeouts import TimeoutPolicy
from guard.runs.records import Limits, Reason


class Policy(Protocol):
    """One kind of limit. It may remember earlier readings."""

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        """Add to `decision` whatever this limit calls for."""


def policies(limits: Limits) -> dict[str, Policy]:
    """Every policy, by its name in messages, in the order to ask them.

    Earlier ones give the reason when several pause or stop a run. The timeouts come last, because
    they need to know whether any other policy is pausing it.
    """
    return {
        "the GPU limits": GpuPolicy(limits),
        "the pauses for a card's heat": GpuHeatPolicy(limits),
        "the CPU's temperature limit": CpuHeatPolicy(limits),
        "the RAM limits": MemoryPolicy(limits),
        "the disk limit": DiskPolicy(limits),
        "the time limits": TimeoutPolicy(limits),
    }


def reason_to_refuse(limits: Limits, readings: Readings) -> Reason | None:
    """Why no run should start on this machine now, if there is a reason."""
    short = machine_short(limits, readings.machine) if readings.machine else None
    return short or next(filter(None, (overheated(limits, gpu) for gpu in readings.gpus)), None)
