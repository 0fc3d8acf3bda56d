"""The second stage of a job's process: `guard exec` or `guard resume`, without a terminal."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.progress import hidden_progress
from guard.core.text import first_few
from guard.daemon import systemd
from guard.daemon.queue import Queue, QueueEntry, Submission
from guard.daemon.records import record_start_failure
from guard.daemon.subscriptions import Subscriptions, subscription_key
from guard.launch.pinned_code import with_recorded_pin, written_during
from guard.launch.run_job import Steps, run_job
from guard.provenance.redaction import redact_text
from guard.provenance.sources import changed_since
from guard.runs.records import LIVE_STATES, Manifest, Reason
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.runs.writer import ended_event
from guard.supervisor.hooks import Hooks
from guard.supervisor.inbox import Interrupted
from guard.supervisor.job import Job
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_POLL_S = 0.5


def build_job(entry: QueueEntry, submission: Submission) -> Job:
    # The machine may reach a limit between the daemon's check and the run's own, so wait for it.
    settings = Settings(submission.flags | {"wait": "true"}, Path(submission.cwd))
    job = Job(
        command=submission.command,
        settings=settings,
        environment=dict(os.environ),
        run=entry.run,
        is_queued=True,
        shares_gpu=entry.shares_gpu,
    )
    return with_recorded_pin(job, entry.run.read_manifest())


def main(state: str, run_id: str, token: str) -> None:
    queue = Queue(Path(state))
    entry, submission = queue.entry(run_id), queue.submission(run_id)
    if entry is None:
        return
    session = Session(quiet=True, progress=hidden_progress)
    subscription = Subscriptions(queue).get(subscription_key(entry))
    urls = subscription.urls if subscription else []  # those of its whole sweep
    submission = replace(submission, flags=submission.flags | {"notify": urls})
    try:
        job = build_job(entry, submission)
        if job.settings.restart:
            queue.amend_start(run_id, token, restarts=True)
        with session.before_each_child(lambda _: _wait_while_parked(session, queue, run_id)):
            outcome = _run(session, entry, submission, job)
    except (Exception, Interrupted) as error:  # nobody reads this process's stderr
        if systemd.is_going_down():
            queue.amend_start(run_id, token, ended_at_shutdown=True)
        else:
            problem = redact_text(_describe(error), submission.command)
            queue.amend_start(run_id, token, problem=problem)
            with suppress(GuardError, OSError):
                _notify_of_failure(queue, entry, urls, problem)
            with suppress(GuardError):
                _fire_failure_hooks(entry, build_job(entry, submission), problem)
        os._exit(125)
    if outcome.manifest.state != "completed" and systemd.is_going_down():
        queue.amend_start(run_id, token, ended_at_shutdown=True)
    else:
        _notify(entry, urls, outcome.manifest)
    session.exit_as(outcome)


def _run(session: Session, entry: QueueEntry, submission: Submission, job: Job) -> "Outcome":
    manifest = entry.run.read_manifest()
    if len(manifest.attempts) != entry.earlier_attempts:
        raise GuardError("someone else has started it")
    if changed := changed_since(submission.code):
        job.warnings.append(
            f"the code has changed since the job was submitted: {first_few(changed)}. It runs as "
            "it is now; see --pin-code."
        )
    earlier = [RunFolder(Path(folder)) for folder in submission.after]
    if job.pin and (made := written_during(job.pin, earlier)):
        job.warnings.append(
            f"it reads these as they were pinned, though they changed during its --after run: "
            f"{first_few(made)}. If that run makes them, name them with --input."
        )
    if entry.resume_after is None:
        return run_job(session, job, Steps(requeue=False))

    # Not sooner, so that they do not delay a plain start.
    from guard.launch.from_record import with_added_arguments
    from guard.launch.resume import Resume

    job = with_added_arguments(job, [*manifest.added_arguments, submission.added_arguments])
    job = replace(job, added_arguments=submission.added_arguments)
    return run_job(session, job, Steps(resume=Resume(run=entry.run), requeue=False))


def _wait_while_parked(session: Session, queue: Queue, run_id: str) -> None:
    """Keep a job that died while parked from restarting on cards that another job has now."""
    while (entry := queue.entry(run_id)) and entry.start and entry.start.parked:
        session.wait(_POLL_S)


def _fire_failure_hooks(entry: QueueEntry, job: Job, problem: str) -> None:
    """Run the --on hooks of a job that never started, and so has no supervisor to run them."""
    if (manifest := entry.run.read_manifest()).attempts:
        return
    failed = replace(manifest, state="failed", reason=Reason("not_started", problem))
    hooks = Hooks(job.hooks, entry.run, job.environment, post=lambda _: None)
    hooks.fire(ended_event(failed), failed)
    hooks.wait()


def _notify(entry: QueueEntry, urls: list[str], manifest: Manifest) -> None:
    if urls:
        from guard.supervisor.notify import notify_end

        notify_end(urls, entry.run, manifest, is_queued=True)


def _notify_of_failure(queue: Queue, entry: QueueEntry, urls: list[str], problem: str) -> None:
    """The daemon would record and report the failure too, but it may be down."""
    if not urls:
        return
    with queue.locked():
        if len(entry.run.read_manifest().attempts) == entry.earlier_attempts:
            record_start_failure(entry, problem)
    if (manifest := entry.run.read_manifest()).state not in LIVE_STATES:  # or the keeper reports it
        _notify(entry, urls, manifest)


def _describe(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return f"guard received {error.number.name}"
    return str(error) if isinstance(error, GuardError) else f"{type(error).__name__}: {error}"
