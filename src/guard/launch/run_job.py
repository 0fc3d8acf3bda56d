"""The one way to start a run: every command that runs a script uses it, as does the queue.

`run_job` takes these steps, in this order. `Steps` says which of them a command wants.

1. Inside a Slurm job, watch its time limit.
2. With --run-id, find out whether that run is new, is to be resumed, or is to be joined as a node.
3. Copy the checkpoint that a new run starts from.
4. Back up or store the checkpoints of other runs that this one may write over.
5. For a resume: lock the run, wait for the machine, and restore its snapshot or checkpoint.
6. Run an attempt. With --restart, or if the agent refuses to resume, go back to step 5.
7. Put back what was backed up.
8. Requeue the Slurm job, if Slurm is what ended the run.
9. Send the message for --notify.

A job that attaches to a running process takes only step 6, once, and step 9.

A step's module is imported only if the step is taken, because a plain `guard exec` must not wait.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.launch.final_checkpoints import may_save_over_one, update_index
from guard.runs.checkpoints import recorded_checkpoints
from guard.supervisor.job import Job, mentions
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.command.nodes import NodeLayout
    from guard.launch.from_record import Secrets
    from guard.launch.overwrite_check import Risk
    from guard.launch.resume import Resume
    from guard.launch.starting_copy import StartingPoint
    from guard.runs.records import Manifest
    from guard.runs.run import RunFolder
    from guard.supervisor.attempt import Outcome


class Steps(NamedTuple):
    """What a command wants of `run_job`. The defaults are those of `guard exec`."""

    start_from: StartingPoint | None = None  # another run's checkpoint, for a new run
    back_up: Sequence[Risk] = ()
    resume: Resume | None = None  # an ended run, to add an attempt to
    secrets: Secrets | None = None  # those given with --secret, for a resume or a restart
    resume_if: Callable[[Outcome], bool] | None = None  # whether to follow with a second attempt
    restart: bool = True  # whether --restart applies
    requeue: bool = True  # whether Slurm may run the command again, to carry the run on


_AS_EXEC = Steps()


def run_job(session: Session, job: Job, steps: Steps = _AS_EXEC) -> Outcome:
    """Run the job to the end of its last attempt. Raises GuardError if it cannot start."""
    if job.is_queued or not job.notify_urls:  # the queue sends its jobs' messages
        return _run(session, job, steps)

    from guard.launch.notified import run_and_notify

    return run_and_notify(session, job.notify_urls, lambda: _run(session, job, steps))


def _run(session: Session, job: Job, steps: Steps) -> Outcome:
    if job.attachment:
        return _attempt(session, nullcontext(job))
    if "SLURM_JOB_ID" not in job.environment:
        return _run_on_this_node(session, job, steps)

    from guard.launch.resume import refuse_unless_requeue_resumes
    from guard.slurm.job import conclude, prepare

    job, has_run_before = prepare(session, job, may_requeue=steps.requeue)
    if has_run_before and steps.resume:  # or RUN@STEP would go back there at every requeue
        steps = steps._replace(resume=replace(steps.resume, pick=None))
    outcome = _run_on_this_node(session, job, steps)
    conclude(session, job, outcome, refuse_unless_requeue_resumes if steps.requeue else None)
    return outcome


def _run_on_this_node(session: Session, job: Job, steps: Steps) -> Outcome:
    if job.run_id is None:
        return _run_attempts(session, job, steps)

    from guard.launch import run_id

    run, layout = run_id.find_run_and_layout(job)
    if not (layout.has_other_guards and layout.number):
        try:
            job_of_node_0, resume = run_id.as_node_0(run, job, layout)
            if resume:
                steps = steps._replace(resume=resume, start_from=None, back_up=())
            return _run_attempts(session, job_of_node_0, steps)
        except GuardError as error:
            if not run_id.another_is_node_0(run, layout, error):
                raise
    return _join_attempts(session, run, job, layout)


def _run_attempts(session: Session, job: Job, steps: Steps) -> Outcome:
    """Steps 3 to 7, for a run on one machine or for its node 0."""
    with ExitStack() as stack:
        at_risk = steps.back_up
        if steps.resume:
            from guard.launch.resume import plan_resume
            from guard.launch.resume_snapshot import record_unchecked_snapshot

            record_unchecked_snapshot(steps.resume.run)
            job, at_risk = plan_resume(job, steps.resume)
        if steps.start_from:
            from guard.launch.starting_copy import copied

            job.check_runnable()  # so that a mistyped command is reported before a long copy
            stack.enter_context(copied(session, steps.start_from, job))
        if at_risk:
            from guard.launch.backup import backed_up

            job.check_runnable()
            stack.enter_context(backed_up(session, job, at_risk))
        if not steps.resume and (job.parent or may_save_over_one(job)):
            from guard.launch.other_runs import store_other_runs

            job.check_runnable()
            store_other_runs(session, job)
        if steps.start_from and steps.start_from.announcement:
            session.console.info(steps.start_from.announcement)

        outcome = _attempt(session, _first_attempt(session, job, steps))
        job = replace(job, warnings=[])  # they are in the record now
        if steps.resume:
            outcome = _fall_back(session, job, steps.resume, steps.secrets, outcome)
        if steps.resume_if and steps.resume_if(outcome):
            from guard.launch.resume import Resume, prepared_resume

            resume = Resume(run=outcome.run)
            outcome = _attempt(session, prepared_resume(session, job, resume, steps.secrets))
        if steps.restart and job.settings.restart:
            from guard.launch.restart import Restarts

            restarts = Restarts(session, job, outcome, steps.resume, steps.secrets)
            while restarts.is_due(outcome):
                with restarts.giving_up_on_error(outcome):
                    outcome = _attempt(session, restarts.prepared(outcome))
                    outcome = _fall_back(session, job, restarts.resume, steps.secrets, outcome)
        return outcome


def _first_attempt(session: Session, job: Job, steps: Steps) -> AbstractContextManager[Job]:
    if steps.resume:
        from guard.launch.resume import prepared_resume

        return prepared_resume(session, job, steps.resume, steps.secrets)
    if steps.restart and job.settings.restart and job.parent is None:
        from guard.launch.resume_args import unresumable_warnings

        found = unresumable_warnings(job, "--restart", "restart once there is one")
        job = replace(job, warnings=[*job.warnings, *found])
    return nullcontext(job)


def _fall_back(
    session: Session, job: Job, resume: Resume, secrets: Secrets | None, outcome: Outcome
) -> Outcome:
    """If the agent refused to resume, start from the script's own checkpoint instead."""
    from guard.launch.resume import after_refusal, prepared_resume

    while not session.asked_to_end and (other := after_refusal(outcome.run, job, resume)):
        session.announce(outcome, "falling_back", "trying the script's own checkpoint instead")
        resume = other
        outcome = _attempt(session, prepared_resume(session, job, resume, secrets))
    return outcome


def _join_attempts(session: Session, run: RunFolder, job: Job, layout: NodeLayout) -> Outcome:
    """Run as one of the other nodes, and again each time that node 0 restarts the run."""
    from guard.launch.join import JoiningNode

    node = JoiningNode(session, run, job, layout)
    outcome = _attempt(session, node.first_attempt())
    while node.expects_restart(outcome):
        try:
            outcome = _attempt(session, node.attempt_after(outcome))
        except (GuardError, OSError) as error:
            session.console.warn(f"not restarting: {error}.")
            break
    return outcome


def _attempt(session: Session, preparation: AbstractContextManager[Job]) -> Outcome:
    with (
        preparation as job,
        _with_added_options(session, job) as job,
        _with_pin(session, job) as job,
    ):
        outcome = session.run(job)
    if not outcome.manifest.node:
        with suppress(Exception):  # no error of guard's may change the run's exit status
            update_index(outcome.run)
    say = session.console.warn if outcome.result.state == "stopped" else session.console.info
    say(*closing_lines(outcome.run, outcome.manifest))
    session.console.flush()
    return outcome


def _with_added_options(session: Session, job: Job) -> AbstractContextManager[Job]:
    """The job, set to take the options that guard added even if its script reads only a file."""
    names_file = any(re.search(r"\.(json|ya?ml)\b", word) for word in job.command)
    if not names_file or not (job.checkpoint or job.parent or mentions(job.command, "checkpoint")):
        return nullcontext(job)

    from guard.launch.arguments_file import with_options_in_file

    return with_options_in_file(session, job)


def _with_pin(session: Session, job: Job) -> AbstractContextManager[Job]:
    if job.pin is None:
        return nullcontext(job)

    from guard.launch.pinned_code import with_pinned_programs

    return with_pinned_programs(job, session.console.warn)


def closing_lines(run: RunFolder, manifest: Manifest) -> list[str]:
    """How an attempt ended, which checkpoint is left, and the command that carries on from it."""
    from guard.supervisor.summary import closing_message

    if manifest.attempts[-1].ignored_checkpoint:  # it was stored after the manifest was written
        manifest = replace(manifest, checkpoints=recorded_checkpoints(run, manifest))
    lines = closing_message(run, manifest)
    if manifest.reason and (manifest.checkpoints or manifest.snapshot) and not manifest.node:
        with suppress(Exception):  # as when guard was upgraded under the run
            from guard.launch.advice import how_to_carry_on

            if (advice := how_to_carry_on(run, manifest)) and advice.has_checkpoint:
                lines.append(f"{advice.introduction}: {advice.command}")
    return lines
