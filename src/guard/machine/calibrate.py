"""Searches for the largest batch size that fits in memory, for `guard calibrate`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.launch.preflight import cards_now
from guard.machine.trial import Trial, TrialTiming, run_trial
from guard.machine.trial_backup import TrialBackup
from guard.policy.limits import limits_from
from guard.policy.suggestions import VRAM_TARGET_FRACTION, ram_target_bytes
from guard.runs.records import SCHEMA_VERSION
from guard.runs.settings import RawValue, Settings
from guard.sensors.memory import SystemMemory
from guard.supervisor.job import Job
from guard.supervisor.session import Session

# These override guard.toml, whose settings could slow a trial, publish it or let it save.
_TRIAL_SETTINGS: dict[str, RawValue] = {
    "stop-signal": "KILL",
    "grace": "0",
    "no-agent": "true",
    "timeout": "none",
    "stop-on-nan": "false",
    "keep": "none",
    "input": [],
    "config": [],
    "on": [],
    "notify": [],
    "push": [],
    "wandb": [],
}


class CalibrationRequest(Struct, kw_only=True):
    """The options of `guard calibrate`."""

    sizes: Sequence[int]  # ascending
    first: int  # the size to try first
    repeats: int  # the trials that the answer must survive
    effective_batch: int | None
    timing: TrialTiming


class Calibration(Struct, kw_only=True):
    """The result. Its fields are the JSON of `guard calibrate`."""

    schema_version: int = SCHEMA_VERSION
    largest_batch_size: int | None  # None if none fits
    batch_size: int | None  # the one to use: it may be smaller, to divide the effective batch
    gradient_accumulation_steps: int | None = None
    effective_batch: int | None = None
    max_ram_bytes: int | None
    max_vram_bytes: int | None
    max_vram_fraction: float | None
    trials: list[Trial]


def largest_fitting(
    sizes: Sequence[int], survives: Callable[[int], bool], *, first: int, repeats: int
) -> int | None:
    """The largest of the ascending `sizes` that survives `repeats` trials and fails none.

    Sizes at most double until one fails, since one far too large can take the machine's memory
    faster than any limit acts. The search then bisects. Only a size that is about to be the answer
    is tried again.
    """
    survived: Counter[int] = Counter()  # by index
    too_large = len(sizes)
    while too_large:
        best = max((index for index in survived if index < too_large), default=-1)
        if best + 1 == too_large:
            if survived[best] >= repeats:
                return sizes[best]
            index = best
        elif too_large < len(sizes):
            index = (best + too_large) // 2
        elif best < 0:
            index = min(bisect_left(sizes, first), len(sizes) - 1)
        else:
            index = max(best + 1, bisect_right(sizes, 2 * sizes[best]) - 1)
        if survives(sizes[index]):
            survived[index] += 1
        else:
            too_large = index
    return None


def accumulation(effective_batch: int, fitting: Sequence[int]) -> tuple[int, int]:
    """A batch size and a number of accumulation steps that reach the effective batch.

    They reach it exactly, unless that takes a batch of less than half the largest that fits.
    """
    largest = fitting[-1]
    near = fitting[bisect_left(fitting, min(largest, effective_batch) / 2) :]
    size = next((size for size in reversed(near) if effective_batch % size == 0), None)
    if size is None:
        steps = -(-effective_batch // largest)
        size = fitting[bisect_left(fitting, effective_batch / steps)]
    return size, -(-effective_batch // size)


def with_default_memory_limits(job: Job) -> Job:
    """The job with the RAM and VRAM limits of `guard profile`, where the user set none."""
    targets = {"max-ram": f"{ram_target_bytes(SystemMemory().read().total_bytes)}B"}
    if cards_now(job.environment):
        targets["max-vram"] = f"{VRAM_TARGET_FRACTION:.0%}"
    return replace(job, settings=Settings(targets | job.settings.given, job.cwd))


def calibrate(
    session: Session,
    backup: TrialBackup,
    request: CalibrationRequest,
    on_trial: Callable[[Trial], None],
) -> Calibration:
    """Run the trials, undoing what each one saved. `on_trial` is called after each."""
    trials: list[Trial] = []

    def survives(size: int) -> bool:
        try:
            trials.append(run_trial(session, job, size, request.timing))
        finally:
            backup.undo_saves()
        on_trial(trials[-1])
        return trials[-1].fits

    limits = limits_from(backup.plan.job.settings, SystemMemory().read().total_bytes)
    with backup.protect() as folder:
        job = _trial_job(backup.plan.job, folder)
        sizes = request.sizes
        largest = largest_fitting(sizes, survives, first=request.first, repeats=request.repeats)
    found = Calibration(
        largest_batch_size=largest,
        batch_size=largest,
        max_ram_bytes=limits.max_ram_bytes,
        max_vram_bytes=limits.max_vram_bytes,
        max_vram_fraction=limits.max_vram_fraction,
        trials=trials,
    )
    if largest and request.effective_batch:
        size, steps = accumulation(request.effective_batch, sizes[: sizes.index(largest) + 1])
        found.batch_size, found.gradient_accumulation_steps = size, steps
        found.effective_batch = size * steps
    return found


def _trial_job(job: Job, runs_dir: Path) -> Job:
    """The job as a trial runs it, with its run folders in a temporary `runs_dir`."""
    settings = Settings(job.settings.given | _TRIAL_SETTINGS | {"runs-dir": str(runs_dir)}, job.cwd)
    environment = {**job.environment, "WANDB_MODE": "disabled"}  # trials are not experiments
    return replace(job, settings=settings, environment=environment)
