"""guard prune: delete the checkpoints of all but the best runs."""

from collections.abc import Iterator
from pathlib import Path

import click

from guard.cli.common import (
    can_ask,
    print_lines,
    progress_bar,
    runs_dir_option,
    say,
    sweep_option,
    warn,
)
from guard.core.errors import GuardError, UsageError
from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import format_size
from guard.manage.prune import PrunePlan, plan_pruning, prune_runs
from guard.manage.space import freeable_bytes
from guard.runs.checkpoints import describe
from guard.runs.run import RunFolder
from guard.runs.sweeps import selected_runs
from guard.views.wording import metric_value, params


@click.command()
@click.argument("references", metavar="[RUN]...", nargs=-1)
@sweep_option
@click.option(
    "--keep-best",
    "keep_count",
    type=click.IntRange(min=0),
    metavar="N",
    required=True,
    help="How many runs keep their checkpoints.",
)
@click.option("--by", "metric", metavar="METRIC", help="Rank by this.  [default: as for RUN@best]")
@click.option("--lowest", is_flag=True, help="Lower is better, whatever the metric's name says.")
@click.option("--highest", is_flag=True, help="Higher is better.")
@click.option("--last", "by_last", is_flag=True, help="Take each run's last value, not its best.")
@click.option("--dry-run", is_flag=True, help="Only list the files, and say what it would free.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@runs_dir_option
def prune(
    references: tuple[str, ...],
    sweep: str | None,
    keep_count: int,
    metric: str | None,
    lowest: bool,
    highest: bool,
    by_last: bool,
    dry_run: bool,
    yes: bool,
    runs_dir: Path,
) -> None:
    """Delete the checkpoints of all but the best runs.

    The records stay. It lists the files and asks first. It spares runs that have not completed or
    lack the metric, and files that have changed, are a run's only by a guess, or that another run
    needs.

    \b
    Examples:
      guard prune --sweep lr-search --keep-best 3
      guard prune small medium large --keep-best 1 --by val_acc --dry-run
    """
    if not references and sweep is None:
        raise UsageError("name the runs to prune, or give --sweep")
    if lowest and highest:
        raise UsageError("give either --lowest or --highest")
    runs = selected_runs(runs_dir, references, sweep)
    with progress_bar() as on_progress:
        plan = plan_pruning(
            runs,
            keep_count,
            on_progress,
            metric=metric,
            direction="lowest" if lowest else "highest" if highest else None,
            by_last=by_last,
        )
    print_lines(_plan_lines(plan))
    if not any(plan.each_deletion()):
        say("there is nothing to delete")
        return
    if dry_run or not yes:
        what = f"{_counted(plan)}, and free {format_size(freeable_bytes(plan.paths()))}"
        if dry_run:
            say(f"would delete {what}")
            return
        if not can_ask():
            raise GuardError(f"there is no terminal to ask on; add --yes to delete {what}")
        if not click.confirm(f"Delete {what}?", err=True):
            raise GuardError("nothing was deleted")
    problems: list[str] = []
    with progress_bar() as on_progress:
        freed_bytes = prune_runs(plan, problems.append, on_progress)
    for problem in problems:
        warn(problem)
    say(f"deleted {_counted(plan)}, and freed {format_size(freed_bytes)}")
    if problems:
        raise click.exceptions.Exit(1)


def _counted(plan: PrunePlan) -> str:
    runs = [d.run for d in plan.each_deletion() if d.files or d.holds]
    return f"{plural(len(runs), 'checkpoint')} of {plural(len(set(runs)), 'run')}"


def _plan_lines(plan: PrunePlan) -> Iterator[str]:
    spared: dict[RunFolder, list[str]] = {}
    for run, checkpoint, why in plan.spared_checkpoints:
        spared.setdefault(run, []).append(f"  spare   {describe(run, checkpoint)}: {why}")
    yield f"Ranked by {plan.ranking}."
    yield from (f"keep   {_run_text(plan, run)}" for run in plan.kept)
    for run, deletions in plan.deletions.items():
        yield f"prune  {_run_text(plan, run)}"
        for deletion in deletions:
            for path, status in deletion.files.items():
                yield f"  delete  {shown(path)}  {format_size(status.st_size)}"
            if deletion.holds:
                yield f"  delete  the store's copy of {describe(run, deletion.checkpoint)}"
        yield from spared.get(run, ())
    yield from (f"spare  {_run_text(plan, run)}: {why}" for run, why in plan.spared_runs.items())


def _run_text(plan: PrunePlan, run: RunFolder) -> str:
    value = plan.ranking.values.get(run)
    score = "" if value is None else f"{plan.ranking.metric}={metric_value(value)}"
    return "  ".join(filter(None, [run.id, params(plan.manifests[run].params), score]))
