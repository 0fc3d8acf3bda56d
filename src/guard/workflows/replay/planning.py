"""All that comes before a replay starts: its scratch checkout, its job, and where it may write."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.runs.folder import RunFolder
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest, Parent
from guard.runs.settings import Typed
from guard.supervisor.job import Job
from guard.supervisor.recovery import current_manifest
from guard.workflows import starting_copy
from guard.workflows.compare.comparison import check_fields
from guard.workflows.compare.fields import Fields
from guard.workflows.compare.runs import of_run
from guard.workflows.drift import drift
from guard.workflows.protection import BusyError, Plan, make_plan, put_back_promise
from guard.workflows.rebuilding import recorded_job, saved_configs
from guard.workflows.replay import furnishing
from guard.workflows.replay.interrupting import last_step
from guard.workflows.replay.mirror import Mirror, mirrored
from guard.workflows.replay.relocating import Relocation
from guard.workflows.selection import OnProgress, recorded_checkpoints
from guard.workflows.supplying import Secrets
from guard.workflows.telling import told


class Wishes(Struct, kw_only=True):
    flags: Mapping[str, Typed]
    secrets: Secrets
    fields: Fields
    extra_inputs: list[Path]  # what the script needs, but the run did not record
    interrupt: bool
    in_place: bool


class Replay(Struct, kw_only=True):
    original: RunFolder
    plan: Plan
    mirror: Mirror | None  # None without git, when it runs where the original did
    start: tuple[RunFolder, Checkpoint] | None  # what a branch or an evaluation started from
    last_step: int | None


@contextmanager
def prepared(original: RunFolder, wishes: Wishes, on_progress: OnProgress) -> Iterator[Replay]:
    """Raises GuardError, as early as it can: a replay may take days."""
    manifest = current_manifest(original)
    _check(original, manifest, wishes.fields)
    last = last_step(original) if wishes.interrupt else None
    start = _start_of(original, manifest)
    # Its name must not come to mean the replay, and a timeout would only cut the proof short.
    flags = {"name": f"{manifest.name}-replay", "timeout": "none", **wishes.flags}
    with ExitStack() as stack:
        if manifest.git:
            mirror = stack.enter_context(mirrored(original.runs_dir))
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
            told(original, job, retry=f"guard replay {shlex.quote(original.id)} --interrupt")
        job = replace(
            job,
            parent=Parent(run_id=original.id, kind="replay"),
            checkpoint=starting_copy.path_of_copy(start[1]) if start else None,
        )
        if mirror and Relocation(original, manifest, mirror).writes_inside(job):
            plan = _scratch_plan(original, job, wishes.in_place)
        else:
            plan = make_plan(original, job, in_place=wishes.in_place)
        yield Replay(original=original, plan=plan, mirror=mirror, start=start, last_step=last)


def _scratch_plan(original: RunFolder, job: Job, in_place: bool) -> Plan:
    """The script may yet join the folder that it is given to a path of its own making."""
    plan = Plan(job=job, writes="the scratch checkout")
    with suppress(BusyError):  # so slight a doubt is no reason to refuse
        careful = make_plan(original, job, in_place=in_place)
        if careful.job is not job:
            return careful
        if risks := careful.to_store:
            writes = f"{plan.writes}; in case it does not, {put_back_promise(risks)}"
            return replace(careful, writes=writes)
    return plan


def _check(original: RunFolder, manifest: Manifest, fields: Fields) -> None:
    if manifest.state in LIVE_STATES:
        raise GuardError(f"{original.id} is {manifest.state}; replay it once it has ended")
    if manifest.parent and manifest.parent.kind == "replay":
        raise GuardError(f"{original.id} is itself a replay; replay {manifest.parent.run_id}")
    subject = of_run(original)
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
    mirror: Mirror,
    flags: Mapping[str, Typed],
    wishes: Wishes,
    on_progress: OnProgress,
) -> Job:
    warnings = [
        *furnishing.put_code(original, manifest, mirror, wishes.secrets),
        *furnishing.put_configs(original, manifest, mirror, wishes.secrets),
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
    mirror: Mirror | None,
    fields: Fields,
    on_progress: OnProgress,
) -> Iterator[str]:
    for entry, problem in furnishing.put_data(original, manifest, mirror, on_progress):
        if entry.sha256 and fields.counts(f"data.{os.path.basename(entry.path)}"):
            raise GuardError(f"{problem}.\nTo replay it even so, add --ignore data.")
        yield f"{problem}."
