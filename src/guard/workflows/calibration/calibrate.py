"""A whole calibration: its trials' settings, the search, and the answer."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.policy.limits import limits_from
from guard.policy.suggestions import VRAM_TARGET_FRACTION, ram_target_bytes
from guard.runs.records import SCHEMA_VERSION
from guard.runs.settings import Settings, Typed
from guard.sensors.system import SystemMemory
from guard.supervisor.job import Job
from guard.supervisor.session import Session
from guard.workflows.calibration.search import accumulation, largest_fitting
from guard.workflows.calibration.shelter import Shelter
from guard.workflows.calibration.trials import Timing, Trial, run_trial
from guard.workflows.readiness import cards_now

# What guard.toml says for real runs, but would slow a trial, publish it or let it save.
_FOR_TRIALS: dict[str, Typed] = {
    "stop-signal": "KILL",
    "grace": "0",
    "timeout": "none",
    "stop-on-nan": "false",
    "keep": "none",
    "input": [],
    "config": [],
    "on": [],
    "push": [],
    "wandb": [],
}


class Request(Struct, kw_only=True):
    sizes: Sequence[int]  # ascending
    first: int
    repeats: int
    effective_batch: int | None
    timing: Timing


class Calibration(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    largest_batch_size: int | None  # None if none fits
    batch_size: int | None  # the one to use: it may be smaller, to divide the effective batch
    gradient_accumulation_steps: int | None = None
    effective_batch: int | None = None
    max_ram_bytes: int | None
    max_vram_bytes: int | None
    max_vram_fraction: float | None
    trials: list[Trial]


def with_targets(job: Job) -> Job:
    """A memory limit that the user has not set is that of guard profile."""
    targets = {"max-ram": f"{ram_target_bytes(SystemMemory().read().total_bytes)}B"}
    if cards_now(job.environment):
        targets["max-vram"] = f"{VRAM_TARGET_FRACTION:.0%}"
    return replace(job, settings=Settings(targets | job.settings.given, job.cwd))


def calibrate(
    session: Session, shelter: Shelter, request: Request, on_trial: Callable[[Trial], None]
) -> Calibration:
    trials: list[Trial] = []

    def survives(size: int) -> bool:
        try:
            trials.append(run_trial(session, job, size, request.timing))
        finally:
            shelter.tidy()
        on_trial(trials[-1])
        return trials[-1].fits

    limits = limits_from(shelter.plan.job.settings, SystemMemory().read().total_bytes)
    with shelter.opened() as folder:
        job = _trial_job(shelter.plan.job, folder)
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
    settings = Settings(job.settings.given | _FOR_TRIALS | {"runs-dir": str(runs_dir)}, job.cwd)
    environment = {**job.environment, "WANDB_MODE": "disabled"}  # trials are not experiments
    return replace(job, settings=settings, environment=environment)
