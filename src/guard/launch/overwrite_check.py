"""Finding which other runs' checkpoints a job could write over, and how to avoid that.

A branch, an evaluation or a replay repeats another run's command. `plan_output` redirects its
output if it can. If not, it lists what is at risk, for `run_job` to back up, which is possible only
once the original has ended. Make the plan last, when the job has all its arguments.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints.names import is_checkpoint_folder
from guard.command.edit import given_values, with_options
from guard.command.frameworks import recipe_for, redirecting_recipe
from guard.command.parse import parse_command, script_text
from guard.command.places import NOT_FOR_CHECKPOINTS, named_places
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.core.paths import shown, within, without_numbers
from guard.core.text import plural, printable
from guard.core.units import format_size
from guard.launch.lock import busy_with, lock_holder
from guard.launch.restore import place_of
from guard.provenance.redaction import redact_command
from guard.runs import checkpoints, markers
from guard.runs.checkpoints import is_untouched, named_path, recorded_checkpoints
from guard.runs.good import may_be_whole
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.supervisor.job import Job, mentions
from guard.supervisor.recovery import read_with_all_saves

REDIRECTION_ADVICE = (
    "Send its output elsewhere, with {output_dir} in its arguments or with --output-args "
    "'--out {output_dir}'; or add --in-place, to let it write there."
)
ASKS_FOR_OUTPUT = r"GUARD_OUTPUT_DIR|\bguard\.(output_dir|save)\("


def saved_outside(run: RunFolder) -> list[Checkpoint]:
    """The checkpoints that the run wrote outside its folder, even if they have been moved since."""
    lines = jsonio.read_lines(run.checkpoints_file, Checkpoint)
    return run.located([line for line in lines if os.path.isabs(line.path)])


def _runs_with_same_paths(run: RunFolder) -> Iterator[tuple[RunFolder, list[Checkpoint]]]:
    """Each other run with checkpoints on disk whose paths are this one's, numbers aside."""
    patterns = set(map(_path_pattern, saved_outside(run)))
    for other in all_runs(run.runs_dir) if patterns else ():
        with suppress(GuardError, OSError):  # damaged, or another user's
            theirs = checkpoints.read_checkpoints(other) if other != run else []
            found = [c for c in theirs if _path_pattern(c) in patterns and is_in_place(other, c)]
            if found and not parent_has_pending_backup(other):
                yield other, found


def _path_pattern(checkpoint: Checkpoint) -> tuple[str, str]:
    folder, name = os.path.split(named_path(checkpoint))
    return folder, without_numbers(name)


def is_in_place(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether it is still on disk, judged by its date: many runs may have saved to one path."""
    return checkpoint.present and may_be_whole(checkpoint) and is_untouched(run, checkpoint)


def parent_has_pending_backup(run: RunFolder) -> bool:
    """Whether its checkpoints are about to be moved out, when its parent's are put back."""
    parent = run.read_manifest().parent
    return parent is not None and os.path.exists(
        run.runs_dir / parent.run_id / markers.PENDING_BACKUP
    )


class BusyError(GuardError):
    """The checkpoints at risk cannot be backed up, because their run is live or locked."""


class Risk(Struct):
    """A run's checkpoints that a job could write over."""

    run: RunFolder
    checkpoints: list[Checkpoint]


class OutputPlan(Struct, kw_only=True):
    """Where a job will write, and what must be backed up before it starts."""

    job: Job  # with any arguments that redirect it
    writes: str  # where, in words
    at_risk: list[Risk] = []


def plan_output(
    original: RunFolder, job: Job, *, in_place: bool = False, output_args: list[str] | None = None
) -> OutputPlan:
    """Decide where a job that repeats `original` may write. Raises GuardError if nowhere is safe.

    The first that applies wins: redirect its output (by --output-args, a recipe or {output_dir});
    let it be, if no checkpoint is at risk; let it overwrite, with `in_place`; back up what is at
    risk, if those runs have ended.

    The checkpoints at risk are those of the original, its ancestors, and the runs that have saved
    in its place. `output_args` stands in for the job's setting.
    """
    recipe = recipe_for(job.command, job.cwd)
    reuses_folder = bool(recipe and recipe.remembers_output and (job.checkpoint or job.run))
    risks = _risks(original, job, reuses_folder)
    given = job.settings.output_args if output_args is None else output_args
    if not reuses_folder and (plan := _redirected(original, job, given or [], risks)):
        if not (risks and _redirection_may_fail(original, plan.job, given or [], risks)):
            return plan
        if given and any(_why_busy(risk.run) for risk in risks):
            return plan  # nothing can be stored, and the user has said how
        job = plan.job
    if not risks and (recorded_checkpoints(original) or not _why_busy(original)):
        return OutputPlan(job=job, writes="where the script chooses; no checkpoint is at risk")
    places = describe_places(risks) or "the same folder"
    if in_place:
        return OutputPlan(job=job, writes=f"{places}, over the existing checkpoints (--in-place)")
    for run in [risk.run for risk in risks] or [original]:
        if busy := _why_busy(run):
            raise BusyError(
                f"{busy}, and this could overwrite what is in {places}.\n{REDIRECTION_ADVICE}"
            )
    return OutputPlan(job=job, writes=f"perhaps {places}; {describe_backup(risks)}", at_risk=risks)


def plan_lines(plan: OutputPlan) -> list[str]:
    """What --dry-run prints. The new run's folder has no name yet."""
    job = plan.job
    folder = RunFolder(job.settings.runs_dir / "NEW_RUN")
    python = job.python()
    command = redact_command(([python] if python else []) + job.arguments(folder))[0]
    rows = [("Command", shlex.join(command)), ("Directory", str(job.cwd))]
    if job.checkpoint:
        rows.append(("Checkpoint", shown(folder.path / job.checkpoint)))
    rows += [("Writes to", plan.writes.replace("{output_dir}", shown(folder.output_dir)))]
    rows += [("Warning", warning) for warning in job.warnings]
    return [f"{label:12}{printable(text)}" for label, text in rows]


def describe_places(risks: Sequence[Risk]) -> str:
    """The folders that hold the checkpoints at risk."""
    places = sorted({place_of(risk.run, c) for risk in risks for c in risk.checkpoints})
    return ", ".join("the current folder" if name == "." else name for name in map(shown, places))


def describe_backup(risks: Sequence[Risk]) -> str:
    checkpoints = [c for risk in risks for c in risk.checkpoints]
    size = format_size(sum(c.size_bytes or 0 for c in checkpoints))
    count = plural(len(checkpoints), "existing checkpoint")
    return f"{count} ({size}) will be stored first, and put back afterwards"


def _risks(original: RunFolder, job: Job, reuses_folder: bool) -> list[Risk]:
    lineage = _lineage(original)
    risks = [risk for run in lineage if (risk := _risk(run, reuses_folder)).checkpoints]
    known = {run.id for run in (*lineage, job.run) if run}
    return risks + [
        Risk(run, found) for run, found in _runs_with_same_paths(original) if run.id not in known
    ]


def _lineage(original: RunFolder) -> list[RunFolder]:
    """The run and its ancestors."""
    runs = {original.id: original}
    parent = original.read_manifest().parent
    while parent and parent.run_id not in runs:
        run = RunFolder(original.runs_dir / parent.run_id)
        if not os.path.exists(run.manifest_file):
            break
        runs[run.id], parent = run, run.read_manifest().parent
    return list(runs.values())


def _risk(run: RunFolder, reuses_folder: bool) -> Risk:
    """The run's checkpoints that a repeat of it could overwrite.

    Those in the run's own folder are safe, unless the framework saves beside what it loaded.
    """
    is_busy = _why_busy(run)  # which first finishes the record of a run whose guard died
    whole = (c for c in recorded_checkpoints(run) if c.present and c.sha256)
    exposed = (c for c in whole if reuses_folder or os.path.isabs(c.path))
    if is_busy:  # a save that is torn or gone now will soon have a successor
        return Risk(run, list(exposed) or saved_outside(run)[-1:])
    return Risk(run, [c for c in exposed if may_be_whole(c)])


def _why_busy(run: RunFolder) -> str | None:
    if (state := read_with_all_saves(run).state) in LIVE_STATES:
        return f"{run.id} is {state}"
    return busy_with(run, holder) if (holder := lock_holder(run)) else None


def _redirected(
    original: RunFolder, job: Job, given: list[str], risks: list[Risk]
) -> OutputPlan | None:
    """A plan that sends the job's output elsewhere, if there is a way."""
    old_command = original.read_manifest().command
    options, source = (given, "--output-args") if given else _recipe_options(original, job)
    if options:
        chosen = given_values(job.command, options)
        set_by_user = chosen and chosen != given_values(old_command, options)
        if not set_by_user:
            job = replace(job, command=with_options(job.command, job.cwd, options))
            chosen = given_values(job.command, options)
        places = [os.path.realpath(job.cwd / os.path.expanduser(v)) for v in chosen if v]
        paths = [risk.run.absolute(c.path) for risk in risks for c in risk.checkpoints]
        if any(within(path, place) for path in paths for place in places):
            return None
        where = "{output_dir}" if mentions(chosen or options, "output_dir") else " ".join(chosen)
        return OutputPlan(job=job, writes=f"{where or shlex.join(options)}, by {source}")
    is_same_script = parse_command(old_command).script == parse_command(job.command).script
    placeholders = _placeholder_uses(job.command)
    uses_api = re.search(ASKS_FOR_OUTPUT, script_text(job.command, job.cwd))
    # The original may have used its folder for logs, and saved its checkpoints elsewhere.
    did_not_help = is_same_script and saved_outside(original)
    has_new_placeholder = bool(placeholders - _placeholder_uses(old_command))
    if has_new_placeholder or ((placeholders or uses_api) and not did_not_help):
        return OutputPlan(job=job, writes="{output_dir}")
    return None


def _redirection_may_fail(
    original: RunFolder, job: Job, given: list[str], risks: list[Risk]
) -> bool:
    """Whether the redirected option might not be the one that says where checkpoints go."""
    old_command = original.read_manifest().command
    if parse_command(old_command).script != parse_command(job.command).script:
        return False
    if not (given or _flags_for_output(job.command)):
        return False
    paths = [risk.run.absolute(c.path) for risk in risks for c in risk.checkpoints]

    def contains_checkpoints(words: list[str]) -> bool:
        places = named_places(["", *words], str(job.cwd), is_checkpoint_folder)
        return any(within(path, place) for path in paths for place in places)

    flags = _flags_for_output(job.command) or [given[0].partition("=")[0]]
    old_options = ([flag, *given_values(old_command, [flag, "value"])] for flag in flags)
    if any(map(contains_checkpoints, old_options)):
        return False  # that very option named their folder
    if not given and _recipe_options(original, job)[0]:
        return False
    known = f"{script_text(job.command, job.cwd)} {shlex.join(old_command)}".replace("_", "-")
    likely = (flag for flag in flags if not re.search(NOT_FOR_CHECKPOINTS, flag.lower()))
    is_known_flag = any(flag.replace("_", "-") in known for flag in likely)
    return not is_known_flag or contains_checkpoints(job.command[1:])


def _flags_for_output(command: list[str]) -> list[str]:
    placeholders = sorted(_placeholder_uses(command))
    return [word.partition("=")[0] if "=" in word else flag for flag, word in placeholders]


def _recipe_options(original: RunFolder, job: Job) -> tuple[list[str], str]:
    if (recipe := redirecting_recipe(job.command, job.cwd)) is None:
        return [], ""
    moves = all(
        fnmatchcase(named_path(c), recipe.redirectable_glob) for c in saved_outside(original)
    )
    return list(recipe.output_args) if moves else [], f"the recipe for {recipe.name}"


def _placeholder_uses(command: list[str]) -> set[tuple[str, str]]:
    return {pair for pair in pairwise(command) if mentions([pair[1]], "output_dir")}
