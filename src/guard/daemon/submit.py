"""Putting a job in the queue, after the checks that guard exec would make.

Changing the jobs that wait: their order, what they come after, and cancelling them.

The queue as a person wants to see it, with or without a daemon.
"""

import os
import resource
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from guard.core import __version__, clock
from guard.core.atomic import sync_folder
from guard.core.errors import GuardError, StartError, UsageError
from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.gpus import GpuScanner
from guard.daemon.queue import Queue, QueueEntry, Submission
from guard.daemon.waiting import (
    Dependencies,
    waiting_reason,
)
from guard.policy.limits import limits_from, reserve_bytes
from guard.provenance.startup import StartupFacts
from guard.runs.lookup import find_run
from guard.runs.records import Limits, Manifest, Reason
from guard.runs.run import RunFolder, create_run
from guard.runs.writer import RunWriter
from guard.sensors.gpu import VISIBILITY_VARIABLES
from guard.sensors.memory import SystemMemory
from guard.supervisor.job import Job


def submit_job(
    job: Job, *, gpus: int | None, priority: int, after: Sequence[str], preemptible: bool
) -> QueueEntry:
    """Raises GuardError, and then leaves nothing behind."""
    settings, queue = job.settings, Queue()
    limits = _checked_limits(job)
    if not job.python():
        job.executable()
    opening = StartupFacts(job.command, job.cwd, configs=settings.config, inputs=settings.input)
    gpus, among = _cards(job, gpus)
    folders = [str(_earlier_run(queue, settings.runs_dir, name).path) for name in after]
    with queue.locked(), ExitStack() as undo:
        entries = queue.entries()
        obstacle = Dependencies(entries).obstacle(folders)
        if obstacle and obstacle.held:
            raise GuardError(f"not queued: it {obstacle.message}, and so would never start")
        run = _new_run(job, opening, {entry.run_id for entry in entries}, undo)
        entry = QueueEntry(
            run_id=run.id,
            runs_dir=str(run.runs_dir),
            name=job.name,
            command=opening.command,
            submitted_at=clock.stamp(),
            position=max((entry.position for entry in entries), default=0) + 1,
            priority=priority,
            gpus=gpus,
            among=among,
            preemptible=preemptible,
            after=folders if obstacle else [],
            limits=limits,
        )
        _record(run, job, opening, entry, waiting_reason(run.id, obstacle))
        undo.callback(queue.remove, [run.id])
        queue.add(entry, _launch(job))
        undo.pop_all()
    return entry


def _checked_limits(job: Job) -> Limits:
    total_bytes = SystemMemory().read().total_bytes
    limits = limits_from(job.settings, total_bytes)
    most_bytes = total_bytes - (reserve_bytes(limits, total_bytes) or 0)
    if limits.max_ram_bytes and limits.max_ram_bytes >= most_bytes:
        raise UsageError(
            f"a job starts when its --max-ram is free, and {format_size(limits.max_ram_bytes)} "
            f"never will be: this machine can give {format_size(most_bytes)}"
        )
    return limits


def _cards(job: Job, wanted: int | None) -> tuple[int, list[str] | None]:
    """How many it gets, and among which."""
    if wanted == 0:
        return 0, None
    scanner = GpuScanner()
    if problem := scanner.scan().problem:
        raise GuardError(f"{problem}. For a job that needs no GPU, add --gpus 0")
    visible = scanner.visible(job.environment)
    chosen_by = [name for name in VISIBILITY_VARIABLES if name in job.environment]
    if wanted is None:
        # A list that names no card is a slip, unless it is the usual way to ask for none.
        wanted = int(bool(visible) or _hides_by_mistake(job, chosen_by, scanner))
    if wanted > len(visible):
        where = f"{chosen_by[0]} leaves" if chosen_by else "this machine has"
        raise UsageError(f"the job needs {plural(wanted, 'GPU')}, and {where} {len(visible)}")
    return wanted, visible if chosen_by else None


def _hides_by_mistake(job: Job, chosen_by: list[str], scanner: GpuScanner) -> bool:
    on_purpose = any(job.environment[name].strip() in ("", "-1") for name in chosen_by)
    return not on_purpose and bool(scanner.visible({}))


def _earlier_run(queue: Queue, runs_dir: Path, reference: str) -> RunFolder:
    """A job in the queue is known by its id from any project."""
    of_any_project = (entry.run for entry in queue.entries() if entry.run_id == reference)
    return next(of_any_project, None) or find_run(runs_dir, reference)


def _new_run(job: Job, opening: StartupFacts, taken: set[str], undo: ExitStack) -> RunFolder:
    """With an id that no queued job of another project has."""
    runs_dir = job.settings.runs_dir
    try:
        with ExitStack() as passed_over:
            while True:
                claim = passed_over.enter_context(ExitStack())
                run = create_run(runs_dir, job.name, opening.commit, claim)
                if run.id not in taken:
                    undo.enter_context(claim.pop_all())
                    return run
    except OSError as error:
        raise StartError(f"cannot write to {runs_dir}: {error.strerror}; see --runs-dir") from None


def _record(
    run: RunFolder, job: Job, opening: StartupFacts, entry: QueueEntry, reason: Reason
) -> None:
    manifest = Manifest(
        guard_version=__version__,
        run_id=run.id,
        name=job.name,
        state="queued",
        reason=reason,
        command=opening.command,
        cwd=str(job.cwd),
        started_at=entry.submitted_at,
        git_sha=opening.commit,
        limits=entry.limits,
        redactions=opening.redactions,
    )
    RunWriter(run).write_manifest(manifest)
    sync_folder(run.runs_dir)


def _launch(job: Job) -> Submission:
    os.umask(umask := os.umask(0o077))
    return Submission(
        command=job.command,
        cwd=str(job.cwd),
        flags=job.settings.given | {"runs-dir": str(job.settings.runs_dir)},
        environment=dict(job.environment),
        umask=umask,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )
