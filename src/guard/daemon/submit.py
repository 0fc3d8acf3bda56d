"""`guard submit`: making the checks that `guard exec` would, and adding the job to the queue."""

import os
import resource
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from guard.core import __version__, clock
from guard.core.atomic import sync_folder
from guard.core.errors import GuardError, UsageError
from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.dependencies import Dependencies
from guard.daemon.gpus import GpuScanner
from guard.daemon.queue import Queue, QueueEntry, Submission
from guard.daemon.records import (
    waiting_reason,
)
from guard.policy.limits import limits_from, reserve_bytes
from guard.provenance.startup import StartupFacts
from guard.runs.lookup import find_run
from guard.runs.records import Limits, Manifest, Reason
from guard.runs.run import RunFolder, RunsDirError, create_run
from guard.runs.writer import RunWriter
from guard.sensors.gpu import VISIBILITY_VARIABLES
from guard.sensors.memory import SystemMemory
from guard.supervisor.job import Job


def submit_job(
    job: Job, *, gpus: int | None, priority: int, after: Sequence[str], preemptible: bool
) -> QueueEntry:
    """Create a queued run and its job. If it raises GuardError, it leaves nothing behind."""
    settings, queue = job.settings, Queue()
    limits = _checked_limits(job)
    job.check_runnable()
    facts = StartupFacts(job.command, job.cwd, configs=settings.config, inputs=settings.input)
    gpus, among = _gpu_request(job, gpus)
    folders = [str(_find_dependency(queue, settings.runs_dir, name).path) for name in after]
    with queue.locked(), ExitStack() as undo:
        entries = queue.entries()
        obstacle = Dependencies(entries).obstacle(folders)
        if obstacle and obstacle.held:
            raise GuardError(f"not queued: it {obstacle.message}, and so would never start")
        run = _new_run(job, facts, {entry.run_id for entry in entries}, undo)
        entry = QueueEntry(
            run_id=run.id,
            runs_dir=str(run.runs_dir),
            name=job.name,
            command=facts.command,
            submitted_at=clock.stamp(),
            position=max((entry.position for entry in entries), default=0) + 1,
            priority=priority,
            gpus=gpus,
            among=among,
            preemptible=preemptible,
            after=folders if obstacle else [],
            limits=limits,
        )
        _write_manifest(run, job, facts, entry, waiting_reason(run.id, obstacle))
        undo.callback(queue.remove, [run.id])
        queue.add(entry, _submission(job))
        undo.pop_all()
    return entry


def _checked_limits(job: Job) -> Limits:
    total_bytes = SystemMemory().read().total_bytes
    limits = limits_from(job.settings, total_bytes)
    usable_bytes = total_bytes - (reserve_bytes(limits, total_bytes) or 0)
    if limits.max_ram_bytes and limits.max_ram_bytes >= usable_bytes:
        raise UsageError(
            f"a job starts when its --max-ram is free, and {format_size(limits.max_ram_bytes)} "
            f"never will be: this machine can give {format_size(usable_bytes)}"
        )
    return limits


def _gpu_request(job: Job, wanted: int | None) -> tuple[int, list[str] | None]:
    """How many GPUs the job needs, and the UUIDs that it may have, or None for any."""
    if wanted == 0:
        return 0, None
    scanner = GpuScanner()
    if problem := scanner.scan().problem:
        raise GuardError(f"{problem}. For a job that needs no GPU, add --gpus 0")
    visible = scanner.visible(job.environment)
    chosen_by = [name for name in VISIBILITY_VARIABLES if name in job.environment]
    if wanted is None:
        # A device list that matches no card is taken for a typo, unless it is "" or "-1".
        wanted = int(bool(visible) or _hides_gpus_by_mistake(job, chosen_by, scanner))
    if wanted > len(visible):
        where = f"{chosen_by[0]} leaves" if chosen_by else "this machine has"
        raise UsageError(f"the job needs {plural(wanted, 'GPU')}, and {where} {len(visible)}")
    return wanted, visible if chosen_by else None


def _hides_gpus_by_mistake(job: Job, chosen_by: list[str], scanner: GpuScanner) -> bool:
    on_purpose = any(job.environment[name].strip() in ("", "-1") for name in chosen_by)
    return not on_purpose and bool(scanner.visible({}))


def _find_dependency(queue: Queue, runs_dir: Path, reference: str) -> RunFolder:
    """The run that --after names. A queued job of any project can be named by its id."""
    of_any_project = (entry.run for entry in queue.entries() if entry.run_id == reference)
    return next(of_any_project, None) or find_run(runs_dir, reference)


def _new_run(job: Job, facts: StartupFacts, taken: set[str], undo: ExitStack) -> RunFolder:
    """Create the run's folder, with an id that no queued job of another project has."""
    runs_dir = job.settings.runs_dir
    try:
        with ExitStack() as rejected:
            while True:
                discard = rejected.enter_context(ExitStack())
                run = create_run(runs_dir, job.name, facts.commit, discard)
                if run.id not in taken:
                    undo.enter_context(discard.pop_all())
                    return run
    except OSError as error:
        raise RunsDirError(runs_dir, error) from None


def _write_manifest(
    run: RunFolder, job: Job, facts: StartupFacts, entry: QueueEntry, reason: Reason
) -> None:
    manifest = Manifest(
        guard_version=__version__,
        run_id=run.id,
        name=job.name,
        state="queued",
        reason=reason,
        command=facts.command,
        cwd=str(job.cwd),
        started_at=entry.submitted_at,
        git_sha=facts.commit,
        limits=entry.limits,
        redactions=facts.redactions,
    )
    RunWriter(run).write_manifest(manifest)
    sync_folder(run.runs_dir)


def _submission(job: Job) -> Submission:
    os.umask(umask := os.umask(0o077))
    return Submission(
        command=job.command,
        cwd=str(job.cwd),
        flags=job.settings.given | {"runs-dir": str(job.settings.runs_dir)},
        environment=dict(job.environment),
        umask=umask,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )
