"""Starting an attempt: checking the machine, making the run's folder, and starting the child.

All of this delays the user's script, so it does and imports little.
"""

import os
import time
from _socket import AF_UNIX, socket  # the `socket` module would add 4 ms
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from guard.core import __version__, clock
from guard.core.errors import GuardError, ResourceLimitError, StartError
from guard.policy.decide import reason_to_refuse
from guard.policy.limits import limits_from
from guard.policy.readings import MachineRam, Readings
from guard.process import cgroup, sd_notify
from guard.process.spawn import Child, Keeper
from guard.process.terminal import Streams
from guard.provenance.redaction import Redactor, redact_command
from guard.provenance.startup import CaptureRequest, StartupFacts
from guard.runs import old_tables
from guard.runs.records import Attempt, Limits, Manifest, Node
from guard.runs.run import (
    RunFolder,
    RunsDirError,
    create_named_run,
    create_run,
    mark_latest,
    take_lock,
    this_supervisor,
)
from guard.runs.writer import RunWriter, without_files
from guard.sensors.memory import SystemMemory
from guard.supervisor import agent_folder
from guard.supervisor.console import Console
from guard.supervisor.inbox import Inbox
from guard.supervisor.job import Attachment, Job, recorded_options
from guard.supervisor.samplers import GpuSampler

if TYPE_CHECKING:
    from guard.process.keeper_messages import KeeperConfig


OnFolder = Callable[[RunFolder], None]


class StartedAttempt(NamedTuple):
    """An attempt whose child is running, and everything that was opened for it."""

    job: Job  # its `run` is None if this is the run's first attempt
    folder: RunFolder
    manifest: Manifest
    lock: int  # a descriptor that holds the run's lock
    control: int  # a listening socket
    keeper: Keeper
    streams: Streams
    cgroup: cgroup.JobCgroup | None
    system: SystemMemory
    held_bytes: int  # the machine's anonymous and shared memory, before the child
    gpus: GpuSampler
    provenance: CaptureRequest


def start_child(
    job: Job, inbox: Inbox, console: Console, on_folder: list[OnFolder]
) -> StartedAttempt:
    """Start or attach to the child, or raise GuardError and leave the runs folder as it was."""
    attachment = job.attachment
    with ExitStack() as undo:
        gpus = GpuSampler((attachment or job).environment)
        undo.callback(gpus.close)
        settings, system = job.settings, SystemMemory()
        memory = system.read()
        limits = limits_from(settings, memory.total_bytes, shares_gpu=job.shares_gpu)
        python = None if attachment else job.python()
        executable = None if attachment else python or job.executable()
        is_new = job.run is None or not job.run.read_manifest().attempts
        configs, inputs = (settings.config, settings.input) if is_new else ([], [])
        startup = StartupFacts(
            job.command, job.cwd, configs=configs, inputs=inputs, source_of=job.source_of
        )
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise StartError("this kernel does not list children in /proc (CONFIG_PROC_CHILDREN)")
        gpus.wait_for_first_reading()
        if not attachment:  # which needs the limits all the more on a machine that is past one
            _await_healthy_machine(job, limits, system, gpus, inbox, console)

        token = f"guard-{os.urandom(12).hex()}"
        control = socket(AF_UNIX)
        control.bind(f"\0{token}")
        control.listen()
        try:
            folder, lock = _lock_folder(job, startup, undo)
            for prepare in on_folder:
                prepare(folder)
            words = job.command if attachment else job.arguments(job.run or folder)
            argv = [python, *words] if python else words
            manifest = _record_attempt(job, folder, startup, limits, argv, token, undo)
            agent_dir = None
            if not settings.no_agent:
                undo.callback(agent_folder.remove, folder, manifest)
                agent_dir = agent_folder.create(job, folder, manifest)
        except OSError as error:
            raise RunsDirError(job.run.path if job.run else settings.runs_dir, error) from None

        child, job_cgroup = None, None
        if executable:
            if not settings.no_cgroup:
                job_cgroup = cgroup.create_job_cgroup(limits, memory.total_bytes)
            variables = job.child_environment(
                job.run or folder, manifest.attempts[-1].number, token
            )
            child = Child(
                executable,
                argv,
                str(job.cwd),
                agent_folder.with_agent(variables, agent_dir, manifest.hash_seed, job.pin),
                inbox.original_mask,
                job_cgroup.procs_file if job_cgroup else None,
            )
        held_bytes, streams = system.read().held_bytes, Streams((1, 2) if child else ())
        tables = {} if job.joins else old_tables.look(folder, str(job.cwd), argv, job.search.watch)
        keeper = Keeper(child, streams, lock, _keeper_config(job, folder, manifest))
        undo.pop_all()
    _note_secrets(folder, job.command)
    old_tables.write(folder, manifest.attempts[-1].number, tables)
    if not job.joins:
        mark_latest(folder)
    if is_new:
        job = replace(job, run=None)  # a queued run had only its folder
    provenance = startup.request(python, job.pin)
    return StartedAttempt(
        job=job,
        folder=folder,
        manifest=manifest,
        lock=lock,
        control=control.detach(),
        keeper=keeper,
        streams=streams,
        cgroup=job_cgroup,
        system=system,
        held_bytes=held_bytes,
        gpus=gpus,
        provenance=_of_attachment(provenance, attachment) if attachment else provenance,
    )


def _of_attachment(request: CaptureRequest, attachment: Attachment) -> CaptureRequest:
    """With the process's own start, so that the record shows what has been edited since."""
    ticks = attachment.process.start_ticks + 1  # they are rounded down
    boot_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    started_ns = boot_ns + ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return replace(
        request, python=attachment.python, environment=attachment.environment, started_ns=started_ns
    )


def _note_secrets(folder: RunFolder, command: list[str]) -> None:
    """Each attempt may have other secrets, and its output may show them."""
    redactor = Redactor()
    redactor.command(command)
    if redactor.known_values:
        from guard.provenance import fingerprints  # imports hashlib

        fingerprints.note(folder, redactor.known_values)


def _await_healthy_machine(
    job: Job, limits: Limits, system: SystemMemory, gpus: GpuSampler, inbox: Inbox, console: Console
) -> None:
    """Raise ResourceLimitError if the machine is past a limit or, with --wait, wait."""
    waiting = False
    while True:
        machine = MachineRam(*system.read()[:2])
        reason = reason_to_refuse(limits, Readings(machine=machine, gpus=gpus.latest))
        if reason is None:
            return
        if not job.settings.wait:
            raise ResourceLimitError(f"not started: {reason.message}. To wait, add --wait.")
        if not waiting:
            console.warn(f"waiting to start: {reason.message}.")
            waiting = True
        sd_notify.Notifier(sd_notify.own_variables()).ready(f"waiting to start: {reason.message}")
        inbox.sleep(0.5)


def _create_folder(job: Job, startup: StartupFacts, undo: ExitStack) -> RunFolder:
    """The folder that this supervisor records in, which is made if it is new."""
    if job.run and job.node_info:
        from guard.runs.nodes import node_folder

        return node_folder(job.run, job.node_info.number)
    if job.run:
        return job.run
    if job.run_id:
        return create_named_run(job.settings.runs_dir, job.run_id, undo)
    return create_run(job.settings.runs_dir, job.name, startup.commit, undo)


def _lock_folder(job: Job, startup: StartupFacts, undo: ExitStack) -> tuple[RunFolder, int]:
    folder = _create_folder(job, startup, undo)
    lock = take_lock(folder)
    if lock is None:
        raise GuardError(f"{folder.id} is live already")
    undo.callback(os.close, lock)
    undo.callback(folder.lock_file.unlink, missing_ok=True)
    return folder, lock


def _record_attempt(
    job: Job,
    folder: RunFolder,
    startup: StartupFacts,
    limits: Limits,
    argv: list[str],
    token: str,
    undo: ExitStack,
) -> Manifest:
    """Write the manifest, with a new attempt.

    `token` names the attempt's control socket, and marks its processes' environment.
    """
    now, node_info = clock.stamp(), job.node_info
    is_new_node = job.joins and not folder.manifest_file.exists()
    manifest = folder.read_manifest() if job.run and not is_new_node else None
    if manifest:
        undo.callback(RunWriter(folder).write_manifest, manifest)
    elif is_new_node:
        undo.callback(folder.manifest_file.unlink, missing_ok=True)
    if manifest is None or not manifest.attempts:
        queued, manifest = (
            manifest,
            Manifest(
                run_id=(job.run or folder).id,
                name=job.name,
                state="running",
                command=startup.command,
                cwd=str(job.cwd),
                started_at=now,
                git_sha=startup.commit,
                redactions=startup.redactions,
                parent=job.parent,
            ),
        )
        if queued:
            manifest.sweep, manifest.params = queued.sweep, queued.params
            manifest.submitted_command = queued.submitted_command
        if queued and job.pin:
            manifest.git_sha, manifest.pinned_at = queued.git_sha, queued.pinned_at
    attempt = Attempt(
        number=(node_info and node_info.attempt) or len(manifest.attempts) + 1,
        started_at=now,
        command=redact_command(argv)[0],
        supervisor=this_supervisor(control=token),
        attached=job.attachment.process if job.attachment else None,
        resumed_from=job.resumed_from,
        from_snapshot=without_files(job.snapshot),
        added_arguments=redact_command(["", *job.added_arguments])[0][1:],
        changed_inputs=job.changed_inputs if manifest.attempts else {},
        lost_checkpoints=[checkpoint.number for checkpoint in job.lost_checkpoints],
    )
    hash_seed = manifest.hash_seed or job.hash_seed or int.from_bytes(os.urandom(3)) + 1
    manifest = replace(
        manifest,
        guard_version=__version__,
        runs_dir=str(folder.runs_dir),
        state="running",
        reason=None,
        exit_code=None,
        ended_at=None,
        options=recorded_options(job.settings),
        hash_seed=None if job.attachment else hash_seed,
        pin=job.pin.name if job.pin else None,
        limits=limits,
        search=job.search,
        attempts=[*manifest.attempts, attempt],
        world_size=node_info.world_size if node_info else None,
        node=node_info.number if node_info else None,
        nodes=[Node(number=number) for number in range(node_info.count if node_info else 0)],
    )
    # A new run's manifest is synced by the recorder, once the child is running.
    RunWriter(folder).write_manifest(manifest, sync=job.run is not None)
    return manifest


def _keeper_config(job: Job, folder: RunFolder, manifest: Manifest) -> "KeeperConfig":
    limits, attempt = manifest.limits, manifest.attempts[-1].number
    config: KeeperConfig = {
        "run": str(folder.path),
        "log": str(folder.log_file),
        "max_log_bytes": job.settings.max_log,
        "heartbeat": limits.stall_timeout_s is not None,
        "stop_signal": limits.stop_signal,
        "grace_s": limits.grace_s,
        "patterns": job.search.globs,
        "ignore": job.settings.ignore,
        "snapshot_attempt": attempt if job.wants_snapshots(manifest.command) else None,
        "hooks": job.hooks,
        "notify": job.notify_urls,
        "is_queued": job.is_queued,
        "systemd": sd_notify.own_variables(),
    }
    if job.attachment:
        config["attached"] = job.attachment.process.pid, job.attachment.process.start_ticks
    return config
