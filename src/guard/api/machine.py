"""Hardware functions for a script: the machine's profile, a check of limits, batch-size search."""

import gc
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from guard.api import context
from guard.core import procfs
from guard.core.errors import GuardError, ResourceLimitError
from guard.launch.preflight import reason_not_to_start
from guard.machine.calibrate import largest_fitting
from guard.machine.profile import HardwareProfile, take_profile
from guard.machine.trial import ran_out_of_memory
from guard.policy.limits import limits_from, vram_limit_bytes
from guard.policy.suggestions import VRAM_TARGET_FRACTION, ram_target_bytes
from guard.runs.records import Limits
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.sensors.memory import SystemMemory
from guard.supervisor.diagnosis import diagnose

_LIMITS = (
    *("max-ram", "max-vram", "max-system-ram", "min-disk"),
    *("gpu-pause-temp", "gpu-resume-temp", "gpu-abort-temp"),
)


def hardware_profile() -> HardwareProfile:
    """What `guard profile --json` prints, as attributes, with this interpreter's torch."""
    return take_profile(sys.executable, Path.cwd(), context.runs_dir())


def assert_within_limits(
    *,
    max_system_ram: str | None = None,
    gpu_abort_temp: float | str | None = None,
    min_disk: str | None = None,
) -> None:
    """Raise ResourceLimitError if the machine is too full or too hot to start training.

    Each limit takes the same values as its flag, and defaults to the run's or else guard.toml's.
    """
    given = {"max-system-ram": max_system_ram, "min-disk": min_disk}
    flags = {name: str(value) for name, value in given.items() if value is not None}
    if gpu_abort_temp is not None:  # unset the pause limits, which could conflict with it
        flags |= {"gpu-abort-temp": str(gpu_abort_temp)}
        flags |= {"gpu-pause-temp": "none", "gpu-resume-temp": "none"}
    if reason := reason_not_to_start(_limits(flags), os.environ, Path.cwd()):
        raise ResourceLimitError(reason.message)


def calibrate_batch_size(
    trial_fn: Callable[[int], object], candidates: Iterable[int], repeats: int = 2
) -> int:
    """The largest candidate for which `trial_fn(size)` stays inside the RAM and VRAM targets.

    `trial_fn` should take a few training steps. An exception other than running out of memory
    propagates. Raises ResourceLimitError if no candidate fits.
    """
    sizes = sorted(set(map(operator.index, candidates)))
    if not sizes or sizes[0] < 1 or repeats < 1:
        raise ValueError("give at least one candidate; each, and repeats, must be 1 or more")
    limits = _limits({})

    def fits(size: int) -> bool:
        _release_memory()
        return (
            _completes(trial_fn, size)
            and _ram_within_target(limits)
            and _vram_within_target(limits)
        )

    try:
        largest = largest_fitting(sizes, fits, first=sizes[0], repeats=repeats)
    finally:
        _release_memory()
    if largest is None:
        raise ResourceLimitError(f"even a batch of {sizes[0]} is too large")
    return largest


def _limits(flags: dict[str, str]) -> Limits:
    """The limits from `flags`, then the supervised run's options, then guard.toml."""
    run_options: dict[str, RawValue] = {}
    if folder := context.supervised_run():
        with suppress(GuardError):
            options = RunFolder(folder).read_manifest().options
            run_options = {name: options[name] for name in _LIMITS if name in options}
    return limits_from(Settings(run_options | flags, Path.cwd()), SystemMemory().read().total_bytes)


def _completes(trial_fn: Callable[[int], object], size: int) -> bool:
    """Run one trial. Returns False if it ran out of RAM or VRAM."""
    try:
        trial_fn(size)
    except MemoryError:
        return False
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        reason = diagnose(1, text, oom_killed=False, shm_free_bytes=None, gpu_lost=False)
        if not ran_out_of_memory(reason):
            raise
        return False
    return True


def _release_memory() -> None:
    """Free the last trial's memory, and reset the peak RAM and VRAM counters."""
    gc.collect()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, and nothing else
    if cuda := _cuda():
        cuda.empty_cache()
        for device in _devices_in_use(cuda):
            cuda.reset_peak_memory_stats(device)


def _ram_within_target(limits: Limits) -> bool:
    # psutil does not report peak RSS on Linux.
    status = procfs.fields(procfs.read("/proc/self/status"))
    target_bytes = limits.max_ram_bytes or ram_target_bytes(SystemMemory().read().total_bytes)
    return status.get("VmHWM", 0) - status.get("RssFile", 0) < target_bytes


def _vram_within_target(limits: Limits) -> bool:
    if (cuda := _cuda()) is None:
        return True

    def target_bytes(device: int) -> float:
        total = cuda.get_device_properties(device).total_memory
        return vram_limit_bytes(limits, total) or float(VRAM_TARGET_FRACTION * total)

    return all(
        cuda.max_memory_reserved(device) < target_bytes(device) for device in _devices_in_use(cuda)
    )


def _cuda() -> ModuleType | None:
    """torch.cuda, if the script has used it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def _devices_in_use(cuda: ModuleType) -> list[int]:
    return [device for device in range(cuda.device_count()) if cuda.max_memory_reserved(device)]
