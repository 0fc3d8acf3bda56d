"""Resolving the user's settings, with their shares and defaults, into a run's `Limits`."""

from typing import TYPE_CHECKING

from guard.core.errors import UsageError
from guard.core.units import GIB, format_size
from guard.runs.records import Limits

if TYPE_CHECKING:  # the tracker needs no settings
    from guard.runs.settings import Settings

_SYSTEM_RAM_RESERVE = 0.1
_LARGEST_RESERVE_BYTES = 8 * GIB
_SMALL_DISK_RESERVE = 0.25  # the default alone would pause for ever on a 64 MiB /dev/shm
RESUME_BELOW_PAUSE_C = 7
# Another job's temperature hold lets a shared card cool by this much, and no further.
SHARED_RESUME_BELOW_PAUSE_C = 2


def limits_from(settings: "Settings", ram_total_bytes: int, *, shares_gpu: bool = False) -> Limits:
    """The limits for this machine. Raises UsageError for settings that contradict each other."""
    pause, resume, abort = (
        settings.gpu_pause_temp,
        settings.gpu_resume_temp,
        settings.gpu_abort_temp,
    )
    if pause == "auto" and "gpu-abort-temp" not in settings.given:
        abort = "auto"
    _check_temperatures(pause, resume, abort, "gpu-pause-temp" in settings.given)
    if resume in (None, "auto"):
        below_c = SHARED_RESUME_BELOW_PAUSE_C if shares_gpu else RESUME_BELOW_PAUSE_C
        resume = pause - below_c if isinstance(pause, float) else pause
    max_ram, max_vram, min_disk = settings.max_ram, settings.max_vram, settings.min_disk
    disk_fraction = min_disk if isinstance(min_disk, float) else None
    return Limits(
        gpu_pause_temp_c=pause,
        gpu_resume_temp_c=resume,
        gpu_abort_temp_c=abort,
        gpu_hold=not settings.no_gpu_hold and settings.gpu_resume_temp in (None, "auto"),
        cpu_pause_temp_c=settings.cpu_pause_temp,
        max_vram_bytes=max_vram if isinstance(max_vram, int) else None,
        max_vram_fraction=max_vram if isinstance(max_vram, float) else None,
        shares_gpu=shares_gpu,
        max_ram_bytes=int(max_ram * ram_total_bytes) if isinstance(max_ram, float) else max_ram,
        max_system_ram_fraction=_system_ram_fraction(settings, ram_total_bytes),
        min_disk_bytes=min_disk if isinstance(min_disk, int) else None,
        min_disk_fraction=disk_fraction if "min-disk" in settings.given else _SMALL_DISK_RESERVE,
        timeout_s=settings.timeout,
        stall_timeout_s=settings.stall_timeout,
        max_pause_s=settings.max_pause,
        grace_s=settings.grace,
        stop_signal=settings.stop_signal,
    )


def reserve_bytes(limits: Limits, ram_total_bytes: int) -> int | None:
    """The RAM that must stay available on the machine."""
    fraction = limits.max_system_ram_fraction
    return None if fraction is None else int((1 - fraction) * ram_total_bytes)


def vram_limit_bytes(limits: Limits, vram_total_bytes: int | None) -> int | None:
    """--max-vram on a card of this size. None if it is unset, or a share of an unknown size."""
    if limits.max_vram_fraction and vram_total_bytes:
        return int(limits.max_vram_fraction * vram_total_bytes)
    return limits.max_vram_bytes


def least_free_bytes(limits: Limits, disk_total_bytes: int) -> int:
    """The space that must stay free on a disk. The default is the lesser of a size and a share."""
    share_bytes = int((limits.min_disk_fraction or 0) * disk_total_bytes)
    return min(filter(None, (limits.min_disk_bytes, share_bytes)), default=0)


def _system_ram_fraction(settings: "Settings", total_bytes: int) -> float | None:
    if "max-system-ram" not in settings.given:
        return 1 - min(_SYSTEM_RAM_RESERVE, _LARGEST_RESERVE_BYTES / total_bytes)
    share = settings.max_system_ram
    if not isinstance(share, int):
        return share
    if share > total_bytes:
        raise UsageError(f"--max-system-ram is more than the {format_size(total_bytes)} there is")
    return share / total_bytes


def _check_temperatures(pause: object, resume: object, abort: object, pause_given: bool) -> None:
    if pause is None and resume is not None:
        raise UsageError("--gpu-resume-temp means nothing with --gpu-pause-temp none")
    if not isinstance(pause, float):
        return
    if isinstance(resume, float) and resume >= pause:
        raise UsageError(f"--gpu-resume-temp {resume:g} must be under --gpu-pause-temp {pause:g}")
    if isinstance(abort, float) and pause_given and pause >= abort:
        raise UsageError(f"--gpu-pause-temp {pause:g} must be under --gpu-abort-temp {abort:g}")
