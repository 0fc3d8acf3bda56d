"""Putting a job in the queue, after the checks that guard exec would make.

Changing the jobs that wait: their order, what they come after, and cancelling them.

The queue as a person wants to see it, with or without a daemon.
"""

import os
import resource
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from guard import __version__
from guard.core import clock
from guard.core.atomic import sync_folder
from guard.core.errors import GuardError, StartError, UsageError
from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.gpus import CHOOSING_VARIABLES, Surveyor
from guard.daemon.queue import Entry, Launch, Queue
from guard.daemon.status import MachineStatus
from guard.daemon.waiting import (
    Dependencies,
    mark_ended,
    mark_unstarted,
    mark_waiting,
    waiting_reason,
)
from guard.policy.limits import limits_from, reserve_bytes
from guard.provenance.startup import StartupFacts
from guard.runs.lookup import find_run
from guard.runs.records import Limits, Manifest, Reason
from guard.runs.run import RunFolder, create_run, this_supervisor
from guard.runs.writer import RunWriter
from guard.sensors.system import SystemMemory
from guard.supervisor.job import Job

_CANCELLED = Reason("user", "cancelled before it started")
_THREADS = 16  # deleting a file can wait a millisecond for the disk, and a job has three


def submit_job(
    job: Job, *, gpus: int | None, priority: int, after: Sequence[str], preemptible: bool
) -> Entry:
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
        entry = Entry(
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
    surveyor = Surveyor()
    if problem := surveyor.survey().problem:
        raise GuardError(f"{problem}. For a job that needs no GPU, add --gpus 0")
    visible = surveyor.visible(job.environment)
    chosen_by = [name for name in CHOOSING_VARIABLES if name in job.environment]
    if wanted is None:
        # A list that names no card is a slip, unless it is the usual way to ask for none.
        wanted = int(bool(visible) or _hides_by_mistake(job, chosen_by, surveyor))
    if wanted > len(visible):
        where = f"{chosen_by[0]} leaves" if chosen_by else "this machine has"
        raise UsageError(f"the job needs {plural(wanted, 'GPU')}, and {where} {len(visible)}")
    return wanted, visible if chosen_by else None


def _hides_by_mistake(job: Job, chosen_by: list[str], surveyor: Surveyor) -> bool:
    on_purpose = any(job.environment[name].strip() in ("", "-1") for name in chosen_by)
    return not on_purpose and bool(surveyor.visible({}))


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


def _record(run: RunFolder, job: Job, opening: StartupFacts, entry: Entry, reason: Reason) -> None:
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


def _launch(job: Job) -> Launch:
    os.umask(umask := os.umask(0o077))
    return Launch(
        command=job.command,
        cwd=str(job.cwd),
        flags=job.settings.given | {"runs-dir": str(job.settings.runs_dir)},
        environment=dict(job.environment),
        umask=umask,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )


class NotQueuedError(GuardError):
    def __init__(self, reference: str) -> None:
        super().__init__(f"no job {reference!r} in the queue; see guard queue")


def cancel_jobs(queue: Queue, references: Sequence[str] | None) -> list[Entry]:
    """Those named or, given None, all that wait."""
    with queue.locked():
        entries = queue.entries()
        doomed = [entry for entry in entries if _waits(entry)]
        if references is not None:
            doomed = list({(e := _find(entries, name)).run_id: e for name in references}.values())
        with ThreadPoolExecutor(_THREADS) as pool:
            shares = (doomed[start::_THREADS] for start in range(min(_THREADS, len(doomed))))
            list(pool.map(partial(_cancel, queue), shares))
    return doomed


def withdraw(run: RunFolder) -> bool:
    """Cancel the run if it waits in the queue, and tell whether it did."""
    queue = Queue()
    if not _is_waiting(queue.entry(run.id), run) and run.read_manifest().state != "queued":
        return False
    with queue.locked():
        entry = queue.entry(run.id)
        if entry and _is_waiting(entry, run):
            _cancel(queue, [entry])
            return True
        if (entry and entry.run.path == run.path) or run.read_manifest().state != "queued":
            return False
        mark_unstarted(run, "interrupted", _CANCELLED)  # another machine's, or its queue was lost
        return True


def move(queue: Queue, reference: str, *, to_front: bool) -> Entry:
    def moved(entry: Entry, entries: list[Entry]) -> Entry:
        positions = [other.position for other in entries]
        return replace(entry, position=min(positions) - 1 if to_front else max(positions) + 1)

    return _change(queue, reference, moved)


def prioritise(queue: Queue, reference: str, priority: int) -> Entry:
    return _change(queue, reference, lambda entry, _: replace(entry, priority=priority))


def release_job(queue: Queue, reference: str) -> Entry:
    def released(entry: Entry, _: list[Entry]) -> Entry:
        mark_waiting(entry.run, waiting_reason(entry.run_id, None))
        return replace(entry, after=[])

    return _change(queue, reference, released)


def _change(queue: Queue, reference: str, change: Callable[[Entry, list[Entry]], Entry]) -> Entry:
    with queue.locked():
        entries = queue.entries()
        changed = change(_find(entries, reference), entries)
        queue.save(changed)
    return changed


def _cancel(queue: Queue, entries: list[Entry]) -> None:
    # Leaving the queue is what keeps a job from starting, so only that is synced.
    queue.remove(entry.run_id for entry in entries)
    for entry in entries:
        if entry.resume_after is None:
            mark_unstarted(entry.run, "interrupted", _CANCELLED, sync=False)
        else:
            mark_ended(entry.run, "gave_up", "Not resumed: it was taken out of the queue.")


def _waits(entry: Entry) -> bool:
    """A start that no process has signed can still be withdrawn."""
    return entry.start is None or entry.start.process is None


def _is_waiting(entry: Entry | None, run: RunFolder) -> bool:
    return entry is not None and entry.run.path == run.path and _waits(entry)


def _find(entries: list[Entry], reference: str) -> Entry:
    """The waiting job with this id, name or id prefix."""
    found = (
        [entry for entry in entries if entry.run_id == reference]
        or [entry for entry in entries if entry.name == reference]
        or [entry for entry in entries if reference and entry.run_id.startswith(reference)]
    )
    waiting = [entry for entry in found if _waits(entry)]
    if len(waiting) > 1:
        ids = ", ".join(entry.run_id for entry in waiting[:5]) + " and more" * (len(waiting) > 5)
        raise UsageError(f"{reference!r} could be any of {ids}")
    if waiting:
        return waiting[0]
    if found:
        run_id = found[0].run_id
        raise GuardError(f"{run_id} has started; to end it: guard stop {found[0].run.path}")
    raise NotQueuedError(reference)


class Listed(Struct, kw_only=True):
    run_id: str
    run_dir: str
    name: str
    state: Literal["started", "parked", "ended", "queued", "held"]
    reason: str | None  # why it waits, unless it is merely behind others
    priority: int
    gpus: int
    cards: list[str]
    preemptible: bool
    resuming: bool
    after: list[str]
    command: list[str]
    submitted_at: str


def listed(entries: list[Entry], daemon: MachineStatus | None) -> list[Listed]:
    dependencies = Dependencies(entries)
    return [_listed(entry, dependencies, daemon.waiting if daemon else {}) for entry in entries]


def _listed(entry: Entry, dependencies: Dependencies, waiting: dict[str, str]) -> Listed:
    job = Listed(
        run_id=entry.run_id,
        run_dir=f"{entry.runs_dir}/{entry.run_id}",
        name=entry.name,
        state="queued",
        reason=None,
        priority=entry.priority,
        gpus=entry.gpus,
        cards=entry.start.cards if entry.start else [],
        preemptible=entry.preemptible,
        resuming=entry.resume_after is not None,
        after=entry.after,
        command=entry.command,
        submitted_at=entry.submitted_at,
    )
    start = entry.start
    if start and start.process and not start.is_running(this_supervisor().boot_id):
        job.state, job.reason = "ended", "the daemon has yet to clear it up or resume it"
    elif start:
        job.state = "parked" if start.parked else "started"
    elif obstacle := dependencies.obstacle(entry.after):
        job.state, job.reason = "held" if obstacle.held else "queued", obstacle.message
    else:
        job.reason = waiting.get(entry.run_id)
    return job
