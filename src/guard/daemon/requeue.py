"""`guard resume --sweep`: putting the runs that did not complete back in the queue."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from guard.command.edit import with_options
from guard.core.errors import GuardError
from guard.daemon.job_main import build_job
from guard.daemon.queue import Queue, QueueEntry, Submission
from guard.daemon.records import record_requeued, waiting_reason
from guard.daemon.submit import check_sharing, checked_limits, next_position
from guard.daemon.subscriptions import Subscriptions
from guard.launch.lock import lock_holder
from guard.launch.resume import check_checkpoints
from guard.launch.resume_snapshot import snapshot_to_resume
from guard.provenance.redaction import redact_command, redact_text
from guard.runs.command_line import line_for
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import RunFolder, boot_id
from guard.runs.settings import RawValue, Settings
from guard.runs.writer import RunWriter
from guard.supervisor.notify import check_urls
from guard.supervisor.recovery import read_with_all_saves

_EXIT_TIMEOUT_S, _POLL_S = 60.0, 0.05


class Requeued(Struct):
    queued: int = 0
    left_alone: Counter[str] = field(default_factory=Counter)  # by state
    refused: dict[str, str] = {}  # by run id: why


class _Job(NamedTuple):
    manifest: Manifest
    ended_entry: QueueEntry | None  # if no daemon has cleared it yet
    entry: QueueEntry
    submission: Submission


def requeue_unfinished(
    runs: list[RunFolder], flags: Mapping[str, RawValue], arguments: list[str]
) -> Requeued:
    """Queue each again as it was submitted, but with these settings and arguments."""
    queue, outcome, jobs = Queue(), Requeued(), []
    check_urls(Settings(flags, Path.cwd()).notify_urls if "notify" in flags else [])
    by_urls = {}  # by its --notify: a job that has been queued
    for run in runs:
        _wait_while_exiting(queue, run)
        manifest, entry = read_with_all_saves(run), queue.entry(run.id)
        is_dropped = manifest.state == "queued" and entry is None  # as by a killed submit
        if manifest.state == "completed" or (manifest.state in LIVE_STATES and not is_dropped):
            outcome.left_alone[manifest.state] += 1
        elif entry and (entry.start is None or entry.start.is_running(boot_id())):
            outcome.left_alone["queued"] += 1
        else:
            try:
                jobs.append(_Job(manifest, entry, *_job_of(queue, run, manifest, flags, arguments)))
            except GuardError as error:
                outcome.refused[run.id] = redact_text(str(error))
    with queue.locked():
        first = next_position(queue.entries())
        jobs.sort(key=lambda job: job.entry.position)
        for position, (manifest, seen, entry, submission) in enumerate(jobs, first):
            if queue.entry(entry.run_id) in (None, seen):  # or another has just queued it
                _record(entry, manifest)
                queue.add(replace(entry, position=position), submission)
                outcome.queued += 1
                by_urls[tuple(submission.flags.get("notify", ()))] = entry, submission
        for entry, submission in by_urls.values():
            urls = Settings(submission.flags, Path(submission.cwd)).notify_urls
            Subscriptions(queue).add(entry, urls, submission.environment)
    return outcome


def _wait_while_exiting(queue: Queue, run: RunFolder) -> None:
    """A job's process outlives its last attempt, while it runs hooks and sends its message."""
    until_s = time.monotonic() + _EXIT_TIMEOUT_S
    while (entry := queue.entry(run.id)) and entry.start and entry.start.is_running(boot_id()):
        manifest = run.read_manifest()
        is_starting = len(manifest.attempts) == entry.earlier_attempts or lock_holder(run)
        if is_starting or manifest.state in LIVE_STATES or time.monotonic() > until_s:
            return
        time.sleep(_POLL_S)


def _job_of(
    queue: Queue,
    run: RunFolder,
    manifest: Manifest,
    flags: Mapping[str, RawValue],
    arguments: list[str],
) -> tuple[QueueEntry, Submission]:
    """Raises GuardError if it would not start, or would lose the run's work."""
    if (submitted := queue.as_submitted(run)) is None:
        advice = line_for("resume", run) if manifest.attempts else "submit the sweep again"
        raise GuardError(f"this queue does not know it, as after a move. Instead: {advice}")
    entry, submission = submitted
    cwd = Path(submission.cwd)
    if not os.path.isdir(cwd):
        raise GuardError(f"its folder, {cwd}, is gone")
    own = {name: raw for name, raw in flags.items() if name != "runs-dir"}
    submission = replace(submission, flags=submission.flags | own, added_arguments=[])
    limits = checked_limits(Settings(submission.flags, cwd))
    if entry.shares_gpu:
        check_sharing(limits, entry.gpus, entry.among, preemptible=entry.preemptible)
    entry = replace(entry, limits=limits, resume_after=len(manifest.attempts) or None)
    command = with_options(submission.command, cwd, arguments)
    if not manifest.attempts:
        entry.command = redact_command(command)[0]
        return entry, replace(submission, command=command)
    job = build_job(entry, submission)
    if snapshot_to_resume(run, job) is None:
        try:
            check_checkpoints(run, job, None)
        except GuardError as error:
            afresh = f"To start it afresh, submit the sweep again after: {line_for('rm', run)}"
            raise GuardError(f"{error}\n{afresh}") from None
    return entry, replace(submission, added_arguments=arguments)


def _record(entry: QueueEntry, manifest: Manifest) -> None:
    if manifest.attempts:
        record_requeued(entry.run)
        return
    reason = waiting_reason(entry.run_id, None)
    queued = replace(manifest, state="queued", reason=reason, ended_at=None, command=entry.command)
    if entry.command != manifest.command:
        queued.submitted_command = manifest.submitted_command or manifest.command
    RunWriter(entry.run).write_manifest(queued)
