"""All the limits of one run, and those on disk space and time."""

from guard.core.units import MIB, format_duration, format_size
from guard.policy.gpu import GpuPolicy, overheated
from guard.policy.limits import least_free_bytes
from guard.policy.memory import MemoryPolicy, machine_short
from guard.policy.readings import Decision, Disk, Readings
from guard.runs.records import Limits, Reason

_LONGEST_PAUSE_WITH_RANKS_S = 8 * 60.0  # NCCL's collectives time out after 10 min, paused or not
_DISK_RELIEF_BYTES = 16 * MIB  # beyond the limit, so that a pause does not flap


class Policy:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._gpus = GpuPolicy(limits)
        self._memory = MemoryPolicy(limits)
        self._full: dict[str, Reason] = {}  # by folder
        self._held_since_s: float | None = None

    def decide(self, readings: Readings, now_s: float, *, stopping: bool = False) -> Decision:
        decision = Decision()
        self._gpus.decide(readings, now_s, decision)
        self._memory.decide(readings, now_s, stopping, decision)
        self._judge_disks(readings, decision)
        too_long = self._paused_too_long(readings, now_s, decision.pause_reasons)
        decision.stop = decision.stop or too_long or self._out_of_time(readings)
        return decision

    def _judge_disks(self, readings: Readings, decision: Decision) -> None:
        for disk in readings.disks:
            least = least_free_bytes(self._limits, disk.total_bytes)
            if disk.free_bytes < least and disk.folder not in self._full:
                self._full[disk.folder] = Reason(
                    "disk",
                    f"{disk.folder} has {format_size(disk.free_bytes)} free "
                    f"(limit {format_size(least)})",
                    "Resumes when there is room; see --min-disk.",
                )
            elif disk.free_bytes >= least + min(least // 10, _DISK_RELIEF_BYTES):
                self._full.pop(disk.folder, None)
        decision.pause_reasons += self._full.values()
        if readings.last_save:
            self._warn_of_next_save(readings, *readings.last_save, decision)

    def _warn_of_next_save(
        self, readings: Readings, path: str, size_bytes: int, decision: Decision
    ) -> None:
        above = (disk for disk in readings.disks if path.startswith(f"{disk.folder}/"))
        disk = max(above, key=lambda disk: len(disk.folder), default=None)
        if disk is None or self._full:
            return
        if disk.free_bytes - size_bytes < least_free_bytes(self._limits, disk.total_bytes):
            decision.warnings["next_checkpoint"] = (
                f"the next checkpoint, about {format_size(size_bytes)}, will not fit: "
                f"{disk.folder} has {format_size(disk.free_bytes)} free. Make room; see --min-disk."
            )

    def _paused_too_long(
        self, readings: Readings, now_s: float, holds: list[Reason]
    ) -> Reason | None:
        if not holds or readings.paused_by_hand:
            self._held_since_s = None
            return None
        if self._held_since_s is None:
            self._held_since_s = now_s
        longest = self._limits.max_pause_s
        if longest == "auto":
            longest = _LONGEST_PAUSE_WITH_RANKS_S if readings.several_ranks else None
        if longest is None or now_s - self._held_since_s < longest:
            return None
        message = f"{holds[0].message}, and the pause reached {format_duration(longest)}"
        return Reason(holds[0].kind, message, "See --max-pause.")

    def _out_of_time(self, readings: Readings) -> Reason | None:
        timeout, stall = self._limits.timeout_s, self._limits.stall_timeout_s
        if timeout and readings.active_s >= timeout:
            return Reason("timeout", f"the run reached its --timeout of {format_duration(timeout)}")
        if stall and readings.silent_s >= stall:
            return Reason("stall", f"no output, metric or checkpoint for {format_duration(stall)}")
        return None


def disk_short(limits: Limits, disk: Disk) -> Reason | None:
    least = least_free_bytes(limits, disk.total_bytes)
    if disk.free_bytes >= least:
        return None
    message = f"{disk.folder} has {format_size(disk.free_bytes)} free (limit {format_size(least)})"
    return Reason("disk", message, "Resumes when there is room; see --min-disk.")


def refusal(limits: Limits, readings: Readings) -> Reason | None:
    """Why no run should start on this machine now."""
    short = machine_short(limits, readings.machine) if readings.machine else None
    return short or next(filter(None, (overheated(limits, gpu) for gpu in readings.gpus)), None)
