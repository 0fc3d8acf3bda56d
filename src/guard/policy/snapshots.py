"""Whether there is time and room for a snapshot that nobody is waiting for."""

from guard.core.units import format_size
from guard.policy.limits import least_free_bytes, reserve_bytes
from guard.policy.readings import Readings
from guard.runs.records import Limits

_MORE_RAM = 0.1  # the share by which a trainer may grow while it saves one
_MAX_TIME_SHARE = 0.01


def is_affordable(active_s: float, spent_s: float, last_s: float) -> bool:
    """Whether periodic ones stay within their share of the time, if the next takes as long."""
    return spent_s + last_s <= active_s * _MAX_TIME_SHARE


def why_no_room(
    limits: Limits, readings: Readings, folder: str, last_bytes: int | None
) -> str | None:
    """Why a snapshot in `folder` might pass a limit. `last_bytes` is the size of the last one."""
    ram_bytes = readings.ram.estimate_bytes if readings.ram else 0
    more_bytes = ram_bytes * _MORE_RAM
    if limits.max_ram_bytes and ram_bytes + more_bytes >= limits.max_ram_bytes:
        return "the run is too near --max-ram"
    machine = readings.machine
    reserve = reserve_bytes(limits, machine.total_bytes) if machine else None
    if machine and reserve and machine.available_bytes - more_bytes <= reserve:
        return "the machine is too near --max-system-ram"
    save_bytes = readings.last_save[1] if readings.last_save else 0
    # Until one has been taken, the state is only known to be no more than the run holds.
    held_bytes = ram_bytes + sum(gpu.vram_bytes or 0 for gpu in readings.gpus)
    needed_bytes = (last_bytes or held_bytes) + save_bytes
    above = (disk for disk in readings.disks if f"{folder}/".startswith(f"{disk.folder}/"))
    disk = max(above, key=lambda disk: len(disk.folder), default=None)
    if disk and disk.free_bytes - needed_bytes < least_free_bytes(limits, disk.total_bytes):
        return (
            f"{disk.folder} has {format_size(disk.free_bytes)} free, and one may need "
            f"{format_size(needed_bytes)} with the script's next save"
        )
    return None
