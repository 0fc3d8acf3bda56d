"""`guard submit`: making the checks that `guard exec` would, and adding jobs to the queue."""

import os
import resource
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import __version__, clock
from guard.core.atomic import sync_folder
from guard.core.errors import GuardError, UsageError
from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.admission import reservation_bytes
from guard.daemon.dependencies import Dependencies
from guard.daemon.gpus import GpuScan, GpuScanner
from guard.daemon.queue import Queue, QueueEntry, Submission
from guard.daemon.records import waiting_reason
from guard.daemon.subscriptions import Subscriptions
from guard.launch.pinned_code import refuse_if_unpinnable
from guard.policy.limits import limits_from, reserve_bytes
from guard.provenance import pins
from guard.provenance.sources import checksums, source_files
from guard.provenance.startup import CaptureRequest, StartupFacts
from guard.runs.lookup import find_run
from guard.runs.records import Limits, Manifest, Reason
from guard.runs.register import register
from guard.runs.run import RunFolder, RunsDirError, create_run
from guard.runs.settings import Settings
from guard.runs.writer import RunWriter
from guard.sensors.gpu import VISIBILITY_VARIABLES
from guard.sensors.memory import SystemMemory
from guard.supervisor.job import Job, recorded_options
from guard.supervisor.notify import check_urls

_THREADS = 16  # each job's files are synced, and the disk commits those of several together


class QueueOptions(NamedTuple):
    """What `guard submit` takes beyond a run's settings."""

    gpus: int | None = None
    priority: int = 0
    after: Sequence[str] = ()
    preemptible: bool = False
    shares_gpu: bool = False
    pins_code: bool = False
    sweep: str | None = None


class NewJob(NamedTuple):
    job: Job  # with a `pin`, if it joins a sweep that has one
    params: dict[str, str]  # redacted


def checked_facts(jobs: Sequence[Job]) -> list[StartupFacts]:
    """Make the checks that `guard exec` would. Raises GuardError."""
    for job in {job.command[0]: job for job in jobs}.values():
        job.check_runnable()
    return [
        StartupFacts(
            job.command,
            job.cwd,
            configs=job.settings.config,
            inputs=job.settings.input,
            source_of=job.source_of,
        )
        for job in jobs
    ]


def submit_jobs(new: Sequence[NewJob], options: QueueOptions) -> list[QueueEntry]:
    """Create a queued run for each job. If it raises, it leaves nothing behind.

    The jobs may differ only in their commands, and in their names and paths.
    """
    queue, first, runs_dir = Queue(), new[0].job, new[0].job.settings.runs_dir
    all_facts = checked_facts([one.job for one in new])
    shared = _shared_entry(first, options)
    folders = [str(_find_dependency(queue, runs_dir, name).path) for name in options.after]
    requests = [facts.request(None) for facts in all_facts]
    code = {} if options.pins_code else _code_checksums(requests, runs_dir)
    os.umask(umask := os.umask(0o077))
    with queue.locked(), ExitStack() as undo:
        queued = queue.entries()
        obstacle = Dependencies(queued).obstacle(folders)
        if obstacle and obstacle.held:
            raise GuardError(f"not queued: it {obstacle.message}, and so would never start")
        pin = _pin(first, requests, undo) if options.pins_code else None
        record = pins.read_record(pin) if pin else None
        commit = record.commit if record else all_facts[0].commit
        taken, runs = {entry.run_id for entry in queued}, list[RunFolder]()
        shared.after, shared.position = folders if obstacle else [], next_position(queued)

        def new_entry(one: NewJob, facts: StartupFacts) -> QueueEntry:
            runs.append(_new_run(runs_dir, one.job.name, commit, taken, undo))
            return replace(
                shared,
                run_id=runs[-1].id,
                name=one.job.name,
                command=facts.command,
                submitted_at=clock.stamp(),
                position=shared.position + len(runs) - 1,
                params=one.params,
            )

        def add(one: NewJob, entry: QueueEntry, facts: StartupFacts) -> None:
            manifest = _queued_manifest(entry, facts, waiting_reason(entry.run_id, obstacle), pin)
            manifest.git_sha, manifest.options = commit, recorded_options(one.job.settings)
            RunWriter(entry.run).write_manifest(manifest)
            queue.add(entry, _submission(one.job, code, folders, umask))

        entries: list[QueueEntry] = []
        undo.callback(_withdraw, queue, runs)
        with ThreadPoolExecutor(_THREADS) as pool:
            # A few at a time, so that a kill leaves few folders without a job.
            for some in (slice(at, at + _THREADS) for at in range(0, len(new), _THREADS)):
                entries += map(new_entry, new[some], all_facts[some])
                list(pool.map(add, new[some], entries[some], all_facts[some]))
        sync_folder(runs_dir)
        Subscriptions(queue).add(entries[0], first.notify_urls, dict(first.environment))
        undo.pop_all()
    register(runs_dir)
    return entries


def _shared_entry(job: Job, options: QueueOptions) -> QueueEntry:
    """What the entries of one submission have in common. Raises GuardError if none could run."""
    limits = checked_limits(job.settings)
    gpus, among = _gpu_request(job, options.gpus)
    if options.shares_gpu:
        check_sharing(limits, gpus, among, preemptible=options.preemptible)
    check_urls(job.notify_urls)
    if options.pins_code:
        refuse_if_unpinnable(job)
    return QueueEntry(
        run_id="",
        runs_dir=str(job.settings.runs_dir),
        name=job.name,
        command=[],
        submitted_at="",
        position=0,
        priority=options.priority,
        gpus=gpus,
        among=among,
        preemptible=options.preemptible,
        shares_gpu=options.shares_gpu,
        sweep=options.sweep,
        limits=limits,
    )


def next_position(entries: Sequence[QueueEntry]) -> int:
    return max((entry.position for entry in entries), default=0) + 1


def _withdraw(queue: Queue, runs: list[RunFolder]) -> None:
    queue.remove(run.id for run in runs)
    for run in runs:
        queue.forget(run)


def _pin(job: Job, requests: list[CaptureRequest], undo: ExitStack) -> Path:
    runs_dir = job.settings.runs_dir
    try:
        if job.pin:
            pins.extend_pin(job.pin, requests, runs_dir)
        return job.pin or pins.create_pin(requests, runs_dir, undo)
    except OSError as error:
        raise RunsDirError(runs_dir, error) from None


def _code_checksums(requests: list[CaptureRequest], runs_dir: Path) -> dict[str, int]:
    """They only serve a warning, so a project that cannot be listed goes without."""
    with suppress(GuardError):
        return checksums(source_files(requests, runs_dir))
    return {}


def check_sharing(limits: Limits, gpus: int, among: list[str] | None, *, preemptible: bool) -> None:
    """Raise UsageError unless a job with these can be given --share-gpu."""
    if not (limits.max_vram_bytes or limits.max_vram_fraction):
        raise UsageError("--share-gpu needs --max-vram, which is what the job reserves of a card")
    if gpus != 1:
        raise UsageError(f"--share-gpu is for a job on one GPU, and this one has {gpus}")
    if preemptible:
        raise UsageError("a job that shares a card cannot be --preemptible")
    cards = [card for card in _scanned()[1].cards if among is None or card.gpu.uuid in among]
    if cards and not any(card.could_hold(limits) for card in cards):
        card = max(cards, key=lambda card: card.capacity_bytes or 0)
        wanted = format_size(reservation_bytes(limits, card.gpu))
        raise UsageError(
            f"a job that shares a card starts when its --max-vram is free, and {wanted} never "
            f"will be: the largest card can give {format_size(card.capacity_bytes or 0)}"
        )


@cache
def _scanned() -> tuple[GpuScanner, GpuScan]:
    """The cards, read once for all the jobs of a command."""
    scanner = GpuScanner()
    return scanner, scanner.scan()


def checked_limits(settings: Settings) -> Limits:
    total_bytes = SystemMemory().read().total_bytes
    limits = limits_from(settings, total_bytes)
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
    scanner, (_, problem) = _scanned()
    if problem:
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


def _new_run(
    runs_dir: Path, name: str, commit: str | None, taken: set[str], undo: ExitStack
) -> RunFolder:
    """Create the run's folder, with an id that no queued job of another project has."""
    try:
        with ExitStack() as rejected:
            while True:
                discard = rejected.enter_context(ExitStack())
                run = create_run(runs_dir, name, commit, discard)
                if run.id not in taken:
                    undo.enter_context(discard.pop_all())
                    return run
    except OSError as error:
        raise RunsDirError(runs_dir, error) from None


def _queued_manifest(
    entry: QueueEntry, facts: StartupFacts, reason: Reason, pin: Path | None
) -> Manifest:
    return Manifest(
        guard_version=__version__,
        run_id=entry.run_id,
        name=entry.name,
        state="queued",
        reason=reason,
        command=facts.command,
        cwd=facts.request(None).cwd,
        runs_dir=entry.runs_dir,
        started_at=entry.submitted_at,
        limits=entry.limits,
        redactions=facts.redactions,
        sweep=entry.sweep,
        params=entry.params,
        pin=pin.name if pin else None,
        pinned_at=pins.pinned_at(pin) if pin else None,
    )


def _submission(job: Job, code: dict[str, int], after: list[str], umask: int) -> Submission:
    return Submission(
        command=job.command,
        cwd=str(job.cwd),
        flags=job.settings.given | {"runs-dir": str(job.settings.runs_dir)},
        environment=dict(job.environment),
        umask=umask,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        code=code,
        after=after,
    )
