"""All that comes before a replay starts: its scratch checkout, its job, and where it may write.

Running a prepared replay, killing and resuming it if that is asked, and tidying up.

Killing a replay after a checkpoint that is not its last, and judging what came of that.
"""

import os
import shlex
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.launch import restore, starting_copy
from guard.launch.drift import drift
from guard.launch.from_record import Secrets, recorded_job, saved_configs
from guard.launch.overwrite_check import BusyError, OutputPlan, plan_output, put_back_promise
from guard.launch.resume_args import looks_in_output, with_resume_args
from guard.launch.resume_point import resume_points
from guard.launch.run_job import Steps, run_job
from guard.launch.selection import describe
from guard.launch.starting_copy import StartingPoint
from guard.metrics.history import read_all
from guard.runs.checkpoints import files_of, read_checkpoints, recorded_checkpoints
from guard.runs.markers import inherit_self_resuming
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest, Parent
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue
from guard.runs.writer import amend_checkpoints
from guard.supervisor.control import Reply
from guard.supervisor.job import Job
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session
from guard.verify import sandbox
from guard.verify.compare import check_fields
from guard.verify.fields import FieldFilter
from guard.verify.findings import Resume, VerifyReport
from guard.verify.sandbox import Relocation, Sandbox, open_sandbox
from guard.verify.sides import side_of_run

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_AS_IT_HAPPENS = ("output", "logged")
_POLL_S = 0.01  # a small model can reach its end a fraction of a second after its first save

_TOO_LATE = "it reached its end before it could be interrupted; give it longer between saves"


def last_step(original: RunFolder) -> int | None:
    """That of its last resume point. Raises GuardError if it has no earlier one to stop at."""
    points = [
        c for c in recorded_checkpoints(original) if c.role == "resume" or c.state == "missed"
    ]
    steps = {c.step for c in points if c.step != 0}
    if (
        not any(c.role == "resume" for c in points)
        or (len(points) if None in steps else len(steps)) < 2
    ):
        raise GuardError(
            f"{original.id} saved no checkpoint to resume from before its last, so there is "
            "nowhere to interrupt it. Run it with more frequent saves that hold the optimizer."
        )
    return max((step for step in steps if step is not None), default=None)


def is_midway(checkpoint: Checkpoint, last: int | None) -> bool:
    c = checkpoint
    is_early = c.step is None or last is None or 0 < c.step < last
    return c.role == "resume" and c.state == "intact" and c.owner == "run" and is_early


class _Interruption:
    """--interrupt: kills the replay's first attempt after a checkpoint, with no time to save."""

    def __init__(self, session: Session, last_step: int | None) -> None:
        self._session, self._last_step = session, last_step
        self._killed, self._ended = threading.Event(), threading.Event()
        self._watcher: threading.Thread | None = None
        self._is_resumed = False

    def watch(self, run: RunFolder) -> None:
        """Start waiting for a checkpoint to kill it at. Does nothing for a later attempt."""
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._kill_midway, args=(run,), daemon=True)
            self._watcher.start()

    def close(self) -> None:
        self._ended.set()
        if self._watcher:
            self._watcher.join()

    def calls_for_resume(self, outcome: "Outcome") -> bool:
        """Whether the first attempt was killed with some training left to do."""
        self.close()
        if self._killed.is_set():
            self._is_resumed = is_midway(resume_points(outcome.run)[0], self._last_step)
        return self._is_resumed

    def unproven(self, last: "Outcome") -> str | None:
        """Why the replay has not tested resuming, if it has not."""
        is_completed = last.manifest.state == "completed"
        if not self._is_resumed:
            return _TOO_LATE if is_completed or self._killed.is_set() else None
        if not is_completed:
            return None
        number = last.manifest.attempts[-1].resumed_from
        start = next(c for c in recorded_checkpoints(last.run) if c.number == number)
        return why_unproven(last.run, start)

    def _kill_midway(self, run: RunFolder) -> None:
        size_bytes = 0
        while not self._ended.wait(_POLL_S):
            file = run.checkpoints_file
            has_grown = file.exists() and size_bytes != (size_bytes := file.stat().st_size)
            if has_grown and any(is_midway(c, self._last_step) for c in read_checkpoints(run)):
                self._session.console.info("interrupting the replay, as guard stop --now would.")
                self._session.request("kill", self._on_reply)
                return

    def _on_reply(self, reply: Reply) -> None:
        if reply.message == "stopping":
            self._killed.set()


def why_unproven(replay: RunFolder, start: Checkpoint) -> str | None:
    """Why the second attempt's agreeing with the original would not show an exact resume."""
    later = [c for c in recorded_checkpoints(replay) if c.attempt > start.attempt]
    if not later:
        return f"it saved nothing after it was resumed from {describe(replay, start)}"
    if start.step is not None and _started_over(replay, start, start.step):
        return f"told to resume from step {start.step}, it seems to have started over"
    return None


def _started_over(replay: RunFolder, start: Checkpoint, step: int) -> bool:
    """A script that ignores its checkpoint ends with the same tensors as one that resumes well."""
    first_steps: dict[bool, int] = {}  # before the kill, and after it
    for point in read_all(replay):
        # A trainer's own files carry its earlier history over.
        if point.step is not None and point.source in _AS_IT_HAPPENS:
            first_steps.setdefault(point.attempt > start.attempt, point.step)
    if len(first_steps) == 2 and first_steps[False] < step - 1:
        return first_steps[True] <= first_steps[False]
    # Failing that, by its saves. One with the same bytes as before is not recorded again.
    resumed_ns = epoch_ns(replay.read_manifest().attempts[-1].started_at)
    for c in recorded_checkpoints(replay):
        if c.role == "resume" and c.step is not None and c.step <= step:
            files = filter(Path.exists, files_of(replay, c)) if c.present else []
            if c.attempt > start.attempt or any(f.stat().st_mtime_ns > resumed_ns for f in files):
                return True
    return False


def with_resume_check(
    report: VerifyReport, replay: RunFolder, unproven: str | None
) -> VerifyReport:
    number = replay.read_manifest().attempts[-1].resumed_from
    step = next((c.step for c in recorded_checkpoints(replay) if c.number == number), None)
    resume = Resume(from_step=step, unproven=unproven)
    return replace(report, ok=report.ok and not unproven, resume=resume)


class ReplayOptions(Struct, kw_only=True):
    flags: Mapping[str, RawValue]
    secrets: Secrets
    fields: FieldFilter
    extra_inputs: list[Path]  # what the script needs, but the run did not record
    interrupt: bool
    in_place: bool


class Replay(Struct, kw_only=True):
    original: RunFolder
    plan: OutputPlan
    mirror: Sandbox | None  # None without git, when it runs where the original did
    start: tuple[RunFolder, Checkpoint] | None  # what a branch or an evaluation started from
    last_step: int | None


@contextmanager
def prepare_replay(
    original: RunFolder, wishes: ReplayOptions, on_progress: OnProgress
) -> Iterator[Replay]:
    """Raises GuardError, as early as it can: a replay may take days."""
    manifest = read_or_recover(original)
    _check(original, manifest, wishes.fields)
    last = last_step(original) if wishes.interrupt else None
    start = _start_of(original, manifest)
    # Its name must not come to mean the replay, and a timeout would only cut the proof short.
    flags = {"name": f"{manifest.name}-replay", "timeout": "none", **wishes.flags}
    with ExitStack() as stack:
        if manifest.git:
            mirror = stack.enter_context(open_sandbox(original.runs_dir))
            job = _in_scratch(original, manifest, mirror, flags, wishes, on_progress)
        else:
            mirror, job = None, recorded_job(original, flags, wishes.secrets)
            job = stack.enter_context(saved_configs(original, job, wishes.secrets))
            job.warnings += [
                f"{original.id} was not run in a git repository, so its code was not recorded. "
                f"This runs what is in {job.cwd} now.",
                *_data_warnings(original, manifest, None, wishes.fields, on_progress),
                *drift(original, job, on_progress),
            ]
        if wishes.interrupt:
            with_resume_args(
                original, job, retry=f"guard replay {shlex.quote(original.id)} --interrupt"
            )
        job = replace(
            job,
            parent=Parent(run_id=original.id, kind="replay"),
            checkpoint=starting_copy.path_of_copy(start[1]) if start else None,
        )
        if mirror and Relocation(original, manifest, mirror).writes_inside(job):
            plan = _scratch_plan(original, job, wishes.in_place)
        else:
            plan = plan_output(original, job, in_place=wishes.in_place)
        yield Replay(original=original, plan=plan, mirror=mirror, start=start, last_step=last)


def _scratch_plan(original: RunFolder, job: Job, in_place: bool) -> OutputPlan:
    """The script may yet join the folder that it is given to a path of its own making."""
    plan = OutputPlan(job=job, writes="the scratch checkout")
    with suppress(BusyError):  # so slight a doubt is no reason to refuse
        careful = plan_output(original, job, in_place=in_place)
        if careful.job is not job:
            return careful
        if risks := careful.at_risk:
            writes = f"{plan.writes}; in case it does not, {put_back_promise(risks)}"
            return replace(careful, writes=writes)
    return plan


def _check(original: RunFolder, manifest: Manifest, fields: FieldFilter) -> None:
    if manifest.state in LIVE_STATES:
        raise GuardError(f"{original.id} is {manifest.state}; replay it once it has ended")
    if manifest.parent and manifest.parent.kind == "replay":
        raise GuardError(f"{original.id} is itself a replay; replay {manifest.parent.run_id}")
    subject = side_of_run(original)
    check_fields(fields, [subject])
    if not subject.checkpoints and not subject.metrics:
        raise GuardError(f"{original.id} has no checkpoint or metric to compare a replay with")


def _start_of(original: RunFolder, manifest: Manifest) -> tuple[RunFolder, Checkpoint] | None:
    copy = starting_copy.starting_copy(original)
    if copy is None or manifest.parent is None:
        return None
    parent = RunFolder(original.runs_dir / manifest.parent.run_id)
    if not original.resolve(copy.path).exists() and parent.manifest_file.exists():
        for checkpoint in reversed(recorded_checkpoints(parent)):
            if checkpoint.sha256 == copy.sha256:
                return parent, checkpoint
    return original, copy


def _in_scratch(
    original: RunFolder,
    manifest: Manifest,
    mirror: Sandbox,
    flags: Mapping[str, RawValue],
    wishes: ReplayOptions,
    on_progress: OnProgress,
) -> Job:
    warnings = [
        *sandbox.put_code(original, manifest, mirror, wishes.secrets),
        *sandbox.put_configs(original, manifest, mirror, wishes.secrets),
        *_data_warnings(original, manifest, mirror, wishes.fields, on_progress),
    ]
    for path in wishes.extra_inputs:
        mirror.link(Path(os.path.abspath(path)))
    job = recorded_job(original, flags, wishes.secrets, cwd=mirror.of(manifest.cwd))
    return Relocation(original, manifest, mirror).job(
        replace(job, warnings=warnings + job.warnings)
    )


def _data_warnings(
    original: RunFolder,
    manifest: Manifest,
    mirror: Sandbox | None,
    fields: FieldFilter,
    on_progress: OnProgress,
) -> Iterator[str]:
    for entry, problem in sandbox.put_data(original, manifest, mirror, on_progress):
        if entry.sha256 and fields.counts(f"data.{os.path.basename(entry.path)}"):
            raise GuardError(f"{problem}.\nTo replay it even so, add --ignore data.")
        yield f"{problem}."


def run_replay(
    session: Session, replay: Replay, wishes: ReplayOptions
) -> tuple["Outcome", str | None]:
    """The last attempt's outcome and, with --interrupt, any reason why resuming went untested."""
    original, job, mirror = replay.original, replay.plan.job, replay.mirror
    steps = Steps(back_up=replay.plan.at_risk, secrets=wishes.secrets, restart=False, requeue=False)
    if replay.start:
        parent = original.read_manifest().parent
        to_output = bool(parent and parent.kind == "branch") and looks_in_output(job)
        steps = steps._replace(start_from=StartingPoint(*replay.start, to_output))
    with session.before_each_child(lambda run: _adopt(replay, run)):
        if wishes.interrupt:
            interruption = _Interruption(session, replay.last_step)
            steps = steps._replace(resume_if=interruption.calls_for_resume)
            with closing(interruption), session.before_each_child(interruption.watch):
                outcome = run_job(session, job, steps)
            unproven = interruption.unproven(outcome)
        else:
            outcome, unproven = run_job(session, job, steps), None
    if mirror and (outcome.manifest.state == "completed" or unproven):
        _gather(outcome.run, mirror, job.cwd)
        mirror.release()
    elif mirror:
        session.console.info(f"its checkout is kept, for guard resume: {shown(job.cwd)}")
    return outcome, unproven


def _adopt(replay: Replay, run: RunFolder) -> None:
    if replay.mirror:
        replay.mirror.keep_for(run)
    inherit_self_resuming(replay.original.path, run.path)


def _gather(run: RunFolder, mirror: Sandbox, cwd: Path) -> None:
    """Move the replay's checkpoints from the scratch checkout to its own output/."""
    versions = recorded_checkpoints(run)
    for checkpoint in versions:
        path = run.resolve(checkpoint.path)
        if checkpoint.present and mirror.holds(path) and os.path.lexists(path):
            within = path.parent.relative_to(cwd) if path.parent.is_relative_to(cwd) else ""
            moved = run.recorded(restore.move(run, checkpoint, run.output_dir / within))
            earlier = [c for c in versions if c.path == checkpoint.path and not c.present]
            amend_checkpoints(run, [replace(c, path=moved) for c in (*earlier, checkpoint)])
