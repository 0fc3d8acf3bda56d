"""The limit on free disk space: --min-disk."""

from guard.core.units import MIB, format_size
from guard.policy.limits import least_free_bytes
from guard.policy.readings import Decision, Disk, Readings
from guard.runs.records import Limits, Reason

_HYSTERESIS_BYTES = 16 * MIB


class DiskPolicy:
    """Pauses a run while a disk that it writes to is short of space."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._full: dict[str, Reason] = {}  # by folder

    def decide(self, readings: Readings, now_s: float, decision: Decision) -> None:
        for disk in readings.disks:
            least = least_free_bytes(self._limits, disk.total_bytes)
            if reason := disk_short(self._limits, disk):
                self._full.setdefault(disk.folder, reason)
            elif disk.free_bytes >= least + min(least // 10, _HYSTERESIS_BYTES):
                self._full.pop(disk.folder, None)
        decision.pause_reasons += self._full.values()
        if readings.last_save and not self._full:
            self._warn_of_next_save(readings, *readings.last_save, decision)

    def _warn_of_next_save(
        self, readings: Readings, path: str, size_bytes: int, decision: Decision
    ) -> None:
        above = (disk for disk in readings.disks if path.startswith(f"{disk.folder}/"))
        disk = max(above, key=lambda disk: len(disk.folder), default=None)
        if disk and disk.free_bytes - size_bytes < least_free_bytes(self._limits, disk.total_bytes):
            decision.warnings["next_checkpoint"] = (
                f"the next checkpoint, about {format_size(size_bytes)}, will not fit: "
                f"{disk.folder} has {format_size(disk.free_bytes)} free. Make room; see --min-disk."
            )


def disk_short(limits: Limits, disk: Disk) -> Reason | None:
    """A reason to pause, if the disk has less free space than the limit."""
    least = least_free_bytes(limits, disk.total_bytes)
    if disk.free_bytes >= least:
        return None
    message = f"{disk.folder} has {format_size(disk.free_bytes)} free (limit {format_size(least)})"
    return Reason("disk", message, "Resumes when there is room; see --min-disk.")
