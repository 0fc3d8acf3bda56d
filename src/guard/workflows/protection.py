"""Keeping a run that repeats another's command from harming the original's checkpoints.

    plan = make_plan(original, job, in_place=False)    # changes nothing; GuardError if it refuses
    if dry_run:
        print(*plan_lines(plan), sep="\\n")
    else:
        with protected(session, plan):                 # from guard.workflows.putting_back
            outcome = session.run(plan.job)            # once, or several times
        session.exit_as(outcome)                       # only after the block

Output is redirected if it can be. If not, what is at risk is stored first and put back after,
which is possible only once the original has ended. Make the plan last, when the job has all its
arguments and its checkpoint.
"""

import os
import re
import shlex
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints.arguments import named_places
from guard.checkpoints.names import within
from guard.core.errors import GuardError
from guard.core.text import plural, printable
from guard.core.units import format_size
from guard.provenance import invocation
from guard.provenance.redaction import redact_command
from guard.runs.folder import RunFolder
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.supervisor.job import Job, mentions
from guard.supervisor.recovery import current_manifest
from guard.workflows.claims import busy_with, claim_on
from guard.workflows.moving import place_of
from guard.workflows.neighbours import neighbours, saved_outside
from guard.workflows.scripts import given_values, recipe_of, script_text, with_options
from guard.workflows.selection import recorded_checkpoints, shown

WAYS_OUT = (
    "Send its output elsewhere, with {output_dir} in its arguments or with --output-args "
    "'--out {output_dir}'; or add --in-place, to let it write there."
)
_ASKS_FOR_OUTPUT = r"GUARD_OUTPUT_DIR|\bguard\.(output_dir|save)\("
_NOT_FOR_CHECKPOINTS = r"log|tensorboard|\btb|wandb|cache|sample|plot|metric|te?mp|profil"


class BusyError(GuardError):
    """What is at risk cannot be stored, as its run is still at work."""


class Risk(Struct):
    run: RunFolder
    checkpoints: list[Checkpoint]


class Plan(Struct, kw_only=True):
    job: Job  # with any arguments that redirect it
    writes: str  # where, in words
    to_store: list[Risk] = []


def make_plan(
    original: RunFolder, job: Job, *, in_place: bool = False, output_args: list[str] | None = None
) -> Plan:
    """`output_args` stands in for the job's setting. The original's ancestors are protected too,
    and so are the runs that have saved in its place."""
    recipe = recipe_of(job)
    goes_home = bool(recipe and recipe.remembers_output and (job.checkpoint or job.run))
    risks = _risks(original, job, goes_home)
    given = job.settings["output-args"] if output_args is None else output_args
    if not goes_home and (plan := _redirected(original, job, given or [], risks)):
        if not (risks and _may_miss(original, plan.job, given or [], risks)):
            return plan
        if given and any(_busy(risk.run) for risk in risks):
            return plan  # nothing can be stored, and the user has said how
        job = plan.job
    if not risks and (recorded_checkpoints(original) or not _busy(original)):
        return Plan(job=job, writes="where the script chooses; no checkpoint is at risk")
    places = ", ".join(map(shown, places_of(risks))) or "the same folder"
    if in_place:
        return Plan(job=job, writes=f"{places}, over the original's checkpoints (--in-place)")
    for run in [risk.run for risk in risks] or [original]:
        if busy := _busy(run):
            raise BusyError(f"{busy}, and this could overwrite what is in {places}.\n{WAYS_OUT}")
    return Plan(job=job, writes=f"perhaps {places}; {put_back_promise(risks)}", to_store=risks)


def plan_lines(plan: Plan) -> list[str]:
    """What --dry-run prints. The new run's folder has no name yet."""
    job = plan.job
    folder = RunFolder(job.settings.runs_dir / "NEW_RUN")
    python = job.python()
    command = redact_command(([python] if python else []) + job.arguments(folder))[0]
    rows = [("Command", shlex.join(command)), ("Directory", str(job.cwd))]
    rows += [("Checkpoint", shown(folder.path / job.checkpoint))] if job.checkpoint else []
    rows += [("Writes to", plan.writes.replace("{output_dir}", shown(folder.output_dir)))]
    rows += [("Warning", warning) for warning in job.warnings]
    return [f"{label:12}{printable(text)}" for label, text in rows]


def places_of(risks: list[Risk]) -> list[Path]:
    return sorted({place_of(risk.run, c) for risk in risks for c in risk.checkpoints})


def put_back_promise(risks: list[Risk]) -> str:
    checkpoints = [c for risk in risks for c in risk.checkpoints]
    size = format_size(sum(c.size_bytes or 0 for c in checkpoints))
    count = plural(len(checkpoints), "checkpoint")
    return f"the original's {count} ({size}) will be stored first, and put back afterwards"


def _risks(original: RunFolder, job: Job, goes_home: bool) -> list[Risk]:
    lineage = _lineage(original)
    risks = [risk for run in lineage if (risk := _risk(run, goes_home)).checkpoints]
    known = {run.id for run in (*lineage, job.run) if run}
    return risks + [Risk(run, found) for run, found in neighbours(original) if run.id not in known]


def _lineage(original: RunFolder) -> list[RunFolder]:
    runs = {original.id: original}
    parent = original.read_manifest().parent
    while parent and parent.run_id not in runs:
        run = RunFolder(original.runs_dir / parent.run_id)
        if not os.path.exists(run.manifest_file):
            break
        runs[run.id], parent = run, run.read_manifest().parent
    return list(runs.values())


def _risk(run: RunFolder, goes_home: bool) -> Risk:
    """A path inside the run's folder is relative, and no other run has cause to write there."""
    whole = (c for c in recorded_checkpoints(run) if c.present and c.sha256)
    exposed = (c for c in whole if goes_home or os.path.isabs(c.path))
    if _busy(run):  # a save that is torn or gone now will soon have a successor
        return Risk(run, list(exposed) or saved_outside(run)[-1:])
    return Risk(run, [c for c in exposed if c.state != "torn"])


def _busy(run: RunFolder) -> str | None:
    if (state := current_manifest(run).state) in LIVE_STATES:
        return f"{run.id} is {state}"
    return busy_with(run, claim) if (claim := claim_on(run)) else None


def _redirected(original: RunFolder, job: Job, given: list[str], risks: list[Risk]) -> Plan | None:
    before = original.read_manifest().command
    options, source = (given, "--output-args") if given else _recipe_options(original, job)
    if options:
        chosen = given_values(job.command, options)
        if chosen in ([], given_values(before, options)):  # or else the user has set them already
            job = replace(job, command=with_options(job, options))
            chosen = given_values(job.command, options)
        places = [os.path.realpath(job.cwd / os.path.expanduser(v)) for v in chosen if v]
        paths = [str(risk.run.resolve(c.path)) for risk in risks for c in risk.checkpoints]
        if any(within(path, place) for path in paths for place in places):
            return None
        where = "{output_dir}" if mentions(chosen or options, "output_dir") else " ".join(chosen)
        return Plan(job=job, writes=f"{where or shlex.join(options)}, by {source}")
    is_same_script = _script(before) == _script(job.command)
    uses = _placeholder_uses(job.command)
    asks = re.search(_ASKS_FOR_OUTPUT, script_text(job))
    # The original may have used its folder for logs, and saved its checkpoints elsewhere.
    known_to_fail = is_same_script and saved_outside(original)
    if uses - _placeholder_uses(before) or ((uses or asks) and not known_to_fail):
        return Plan(job=job, writes="{output_dir}")
    return None


def _may_miss(original: RunFolder, job: Job, given: list[str], risks: list[Risk]) -> bool:
    """Whether what redirects the original's script may not be what moves its checkpoints."""
    before = original.read_manifest().command
    if _script(before) != _script(job.command) or not (given or _flags_for_output(job.command)):
        return False
    paths = [str(risk.run.resolve(c.path)) for risk in risks for c in risk.checkpoints]

    def holds_them(words: list[str]) -> bool:
        places = named_places(["", *words], str(job.cwd))
        return any(within(path, place) for path in paths for place in places)

    flags = _flags_for_output(job.command) or [given[0].partition("=")[0]]
    if any(holds_them([flag, *given_values(before, [flag, "value"])]) for flag in flags):
        return False  # that very option named their folder
    if not given and _recipe_options(original, job)[0]:
        return False
    known = f"{script_text(job)} {shlex.join(before)}".replace("_", "-")
    likely = (flag for flag in flags if not re.search(_NOT_FOR_CHECKPOINTS, flag.lower()))
    is_heeded = any(flag.replace("_", "-") in known for flag in likely)
    return not is_heeded or holds_them(job.command[1:])


def _flags_for_output(command: list[str]) -> list[str]:
    uses = sorted(_placeholder_uses(command))
    return [word.partition("=")[0] if "=" in word else flag for flag, word in uses]


def _recipe_options(original: RunFolder, job: Job) -> tuple[list[str], str]:
    recipe = recipe_of(job)
    if recipe is None or not re.search(recipe.output_sign, script_text(job)):
        return [], ""
    moves = all(fnmatchcase(c.path, recipe.output_moves) for c in saved_outside(original))
    return list(recipe.output_args) * moves, f"the recipe for {recipe.name}"


def _placeholder_uses(command: list[str]) -> set[tuple[str, str]]:
    return {pair for pair in pairwise(command) if mentions([pair[1]], "output_dir")}


def _script(command: list[str]) -> list[str]:
    return invocation.split(command).programs[-1:]
