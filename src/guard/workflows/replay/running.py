"""Running a prepared replay, killing and resuming it if that is asked, and tidying up."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.runs.folder import RunFolder
from guard.supervisor.session import Session
from guard.workflows import moving, starting_copy
from guard.workflows.putting_back import protected
from guard.workflows.replay.interrupting import is_midway, killed_midway, why_unproven
from guard.workflows.replay.mirror import Mirror
from guard.workflows.replay.planning import Replay, Wishes
from guard.workflows.resuming import resume_once, resume_points
from guard.workflows.selection import recorded_checkpoints, shown
from guard.workflows.telling import SELF_RESUMING_MARKER, looks_in_output

if TYPE_CHECKING:
    from guard.supervisor.supervise import Outcome

_TOO_LATE = "it reached its end before it could be interrupted; give it longer between saves"


def run_replay(session: Session, replay: Replay, wishes: Wishes) -> tuple["Outcome", str | None]:
    """The last attempt's outcome and, with --interrupt, any reason why resuming went untested."""
    original, job, mirror = replay.original, replay.plan.job, replay.mirror
    if job.python() is None:
        job.executable()  # so that a missing command is not found out only after the storing
    with ExitStack() as stack:
        if replay.start:
            parent = original.read_manifest().parent
            to_output = bool(parent and parent.kind == "branch") and looks_in_output(job)
            stack.enter_context(
                starting_copy.copied(session, *replay.start, job, to_output=to_output)
            )
        stack.enter_context(protected(session, replay.plan))
        stack.enter_context(session.before_each_child(lambda run: _adopt(replay, run)))
        if wishes.interrupt:
            outcome, unproven = _with_interruption(session, replay, wishes)
        else:
            outcome, unproven = session.run(job), None
    if mirror and (outcome.manifest.state == "completed" or unproven):
        _gather(outcome.run, mirror, job.cwd)
        mirror.release()
    elif mirror:
        session.voice.mention(f"its checkout is kept, for guard resume: {shown(job.cwd)}")
    return outcome, unproven


def _adopt(replay: Replay, run: RunFolder) -> None:
    if replay.mirror:
        replay.mirror.keep_for(run)
    if (replay.original.path / SELF_RESUMING_MARKER).exists():
        (run.path / SELF_RESUMING_MARKER).touch()


def _with_interruption(
    session: Session, replay: Replay, wishes: Wishes
) -> tuple["Outcome", str | None]:
    job = replay.plan.job
    with killed_midway(session, replay.last_step) as killed:
        outcome = session.run(job)
    if not killed.is_set():
        return outcome, _TOO_LATE if outcome.manifest.state == "completed" else None
    run = outcome.run
    start = resume_points(run)[0]
    if not is_midway(start, replay.last_step):
        return outcome, _TOO_LATE
    outcome = resume_once(session, run, replace(job, warnings=[]), wishes.secrets)
    if outcome.manifest.state != "completed":
        return outcome, None
    number = outcome.manifest.attempts[-1].resumed_from
    start = next(c for c in recorded_checkpoints(run) if c.number == number)
    return outcome, why_unproven(run, start)


def _gather(run: RunFolder, mirror: Mirror, cwd: Path) -> None:
    """Move the replay's checkpoints from the scratch checkout to its own output/."""
    versions = recorded_checkpoints(run)
    for checkpoint in versions:
        path = run.resolve(checkpoint.path)
        if checkpoint.present and mirror.holds(path) and os.path.lexists(path):
            within = path.parent.relative_to(cwd) if path.parent.is_relative_to(cwd) else ""
            moved = run.recorded(moving.move(run, checkpoint, run.output_dir / within))
            earlier = [c for c in versions if c.path == checkpoint.path and not c.present]
            moving.amend(run, [replace(c, path=moved) for c in (*earlier, checkpoint)])
