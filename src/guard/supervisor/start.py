"""From a job to a running child. All of this delays the start, so it does and imports little."""

import os
import signal
import time
from _socket import AF_UNIX, socket  # the `socket` module would add 4 ms
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from guard.core import __version__, clock
from guard.core.errors import GuardError, ResourceLimitError, StartError
from guard.policy.decide import refusal
from guard.policy.limits import limits_from
from guard.policy.readings import Machine, Readings
from guard.process import cgroup, sd_notify
from guard.process.spawn import Child, Keeper
from guard.process.terminal import Streams
from guard.provenance.redaction import redact_command, redact_text
from guard.provenance.startup import CaptureRequest, StartupFacts
from guard.runs.records import Attempt, Limits, Manifest, Node
from guard.runs.run import (
    RunFolder,
    create_named_run,
    create_run,
    mark_latest,
    take_lock,
    this_supervisor,
)
from guard.runs.writer import RunWriter
from guard.sensors.memory import SystemMemory
from guard.supervisor.inbox import Console, Inbox, Signalled
from guard.supervisor.job import Job
from guard.supervisor.samplers import GpuSampler

if TYPE_CHECKING:
    from guard.process.reaper import KeeperConfig

_FIRST_GPU_READING_S = 3.0  # a driver that takes longer does not hold up the start
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

OnFolder = Callable[[RunFolder], None]


class Interrupted(SystemExit):
    """A signal came while there was no child to pass it to."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(128 + number)
        self.number = number


class Started(NamedTuple):
    job: Job
    folder: RunFolder
    manifest: Manifest
    lock: int
    control: int  # a listening socket
    keeper: Keeper
    streams: Streams
    cgroup: cgroup.JobCgroup | None
    system: SystemMemory
    held_bytes: int  # the machine's anonymous and shared memory, before the child
    gpus: GpuSampler
    provenance: CaptureRequest


def start_child(job: Job, inbox: Inbox, console: Console, on_folder: list[OnFolder]) -> Started:
    """Start the child, or raise GuardError and leave the runs folder as it was."""
    with ExitStack() as undo:
        gpus = GpuSampler(job.environment)
        undo.callback(gpus.close)
        settings, system = job.settings, SystemMemory()
        memory = system.read()
        limits = limits_from(settings, memory.total_bytes)
        python = job.python()
        executable = python or job.executable()
        is_new = job.run is None or not job.run.read_manifest().attempts
        configs, inputs = (settings.config, settings.input) if is_new else ([], [])
        opening = StartupFacts(job.command, job.cwd, configs=configs, inputs=inputs)
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise StartError("this kernel does not list children in /proc (CONFIG_PROC_CHILDREN)")
        _admit(job, limits, system, gpus, inbox, console)

        mark = f"guard-{os.urandom(12).hex()}"
        control = socket(AF_UNIX)
        control.bind(f"\0{mark}")
        control.listen()
        try:
            folder, lock = _claim(job, opening, undo)
            for prepare in on_folder:
                prepare(folder)
            argv = ([python] if python else []) + job.arguments(job.run or folder)
            manifest = _open_attempt(job, folder, opening, limits, argv, mark, undo)
        except OSError as error:
            where = job.run.path if job.run else settings.runs_dir
            raise StartError(f"cannot write to {where}: {error.strerror}; see --runs-dir") from None

        backstop = None if settings.no_cgroup else cgroup.claim(limits, memory.total_bytes)
        child = Child(
            executable,
            argv,
            str(job.cwd),
            job.child_environment(job.run or folder, manifest.attempts[-1].number, mark),
            inbox.original_mask,
            backstop.procs_file if backstop else None,
        )
        held_bytes, streams = system.read().held_bytes, Streams()
        keeper = Keeper(child, streams, lock, _keeper_config(job, folder, limits))
        undo.pop_all()
    if not job.joins:
        mark_latest(folder)
    if is_new:
        job = replace(job, run=None)  # a queued run had only its folder
    return Started(
        *(job, folder, manifest, lock, control.detach(), keeper, streams, backstop),
        *(system, held_bytes, gpus, opening.request(python)),
    )


def wait(inbox: Inbox, seconds: float) -> None:
    """Sleep between children, and leave the inbox empty. Raises Interrupted."""
    deadline_s = time.monotonic() + seconds
    while True:
        message = inbox.take(deadline_s - time.monotonic())
        if isinstance(message, Signalled) and message.number in ENDING_SIGNALS:
            raise Interrupted(message.number)
        if message is None and time.monotonic() >= deadline_s:
            return


def _admit(
    job: Job, limits: Limits, system: SystemMemory, gpus: GpuSampler, inbox: Inbox, console: Console
) -> None:
    gpus.answered.wait(_FIRST_GPU_READING_S)
    waiting = False
    while True:
        machine = Machine(*system.read()[:2])
        reason = refusal(limits, Readings(machine=machine, gpus=gpus.latest))
        if reason is None:
            return
        if not job.settings.wait:
            raise ResourceLimitError(f"not started: {reason.message}. To wait, add --wait.")
        if not waiting:
            console.warn(f"waiting to start: {reason.message}.")
            waiting = True
        sd_notify.Notifier(sd_notify.own_variables()).ready(f"waiting to start: {reason.message}")
        wait(inbox, 0.5)


def _folder(job: Job, opening: StartupFacts, undo: ExitStack) -> RunFolder:
    if job.run and job.node_info:
        from guard.runs.nodes import node_folder

        return node_folder(job.run, job.node_info.number)
    if job.run:
        return job.run
    if job.run_id:
        return create_named_run(job.settings.runs_dir, job.run_id, undo)
    return create_run(job.settings.runs_dir, job.name, opening.commit, undo)


def _claim(job: Job, opening: StartupFacts, undo: ExitStack) -> tuple[RunFolder, int]:
    folder = _folder(job, opening, undo)
    lock = take_lock(folder)
    if lock is None:
        raise GuardError(f"{folder.id} is live already")
    undo.callback(os.close, lock)
    undo.callback(folder.lock_file.unlink, missing_ok=True)
    return folder, lock


def _open_attempt(
    job: Job,
    folder: RunFolder,
    opening: StartupFacts,
    limits: Limits,
    argv: list[str],
    mark: str,
    undo: ExitStack,
) -> Manifest:
    now, node_info = clock.stamp(), job.node_info
    is_new_node = job.joins and not folder.manifest_file.exists()
    manifest = folder.read_manifest() if job.run and not is_new_node else None
    if manifest:
        undo.callback(RunWriter(folder).write_manifest, manifest)
    elif is_new_node:
        undo.callback(folder.manifest_file.unlink, missing_ok=True)
    if manifest is None or not manifest.attempts:
        manifest = Manifest(
            run_id=(job.run or folder).id,
            name=job.name,
            state="running",
            command=opening.command,
            cwd=str(job.cwd),
            started_at=now,
            git_sha=opening.commit,
            redactions=opening.redactions,
            parent=job.parent,
        )
    attempt = Attempt(
        number=(node_info and node_info.attempt) or len(manifest.attempts) + 1,
        started_at=now,
        command=redact_command(argv)[0],
        supervisor=this_supervisor(control=mark),
        resumed_from=job.resumed_from,
    )
    manifest = replace(
        manifest,
        guard_version=__version__,
        state="running",
        reason=None,
        exit_code=None,
        ended_at=None,
        options=_recorded_options(job),
        limits=limits,
        search=job.search,
        attempts=[*manifest.attempts, attempt],
        world_size=node_info.world_size if node_info else None,
        node=node_info.number if node_info else None,
        nodes=[Node(number=number) for number in range(node_info.count if node_info else 0)],
    )
    # A new run's is synced by the recorder, once the child is running.
    RunWriter(folder).write_manifest(manifest, sync=job.run is not None)
    return manifest


def _recorded_options(job: Job) -> dict[str, object]:
    """Those that hold arguments for the script may hold its secrets. So may any hook."""
    return {
        name: redact_text(str(typed), job.settings.value(name)) if name.endswith("-args") else typed
        for name, typed in job.settings.given.items()
        if name != "on"
    }


def _keeper_config(job: Job, folder: RunFolder, limits: Limits) -> "KeeperConfig":
    return {
        "run": str(folder.path),
        "log": str(folder.log_file),
        "max_log_bytes": job.settings.max_log,
        "heartbeat": limits.stall_timeout_s is not None,
        "stop_signal": limits.stop_signal,
        "grace_s": limits.grace_s,
        "patterns": job.settings.pattern,
        "ignore": job.settings.ignore,
        "hooks": job.hooks,
        "systemd": sd_notify.own_variables(),
    }
