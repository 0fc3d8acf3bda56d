"""guard verify: whether runs' files are still the ones recorded, and whether the runs agree.

What the commands that verify share: their options, and handing over the report.
"""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from guard.cli.common import json_option, print_json, runs_dir_option, say
from guard.cli.progress import progress_bar
from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import UsageError
from guard.core.text import plural
from guard.runs.lookup import find_run
from guard.runs.records import LIVE_STATES
from guard.verify.compare import verify_folders, verify_runs
from guard.verify.fields import FieldFilter
from guard.verify.findings import VerifiedRun, VerifyReport
from guard.verify.hashes import FileCheck
from guard.views.comparison import comparison_lines
from guard.views.text import Cell, emit, styled, table
from guard.views.wording import place

Command = TypeVar("Command", bound=Callable[..., Any])


def field_options(command: Command) -> Command:
    match = click.option(
        "--match",
        metavar="FIELD",
        multiple=True,
        help="Of the inputs, only these must agree: code, config, seed, data, packages, hardware, "
        "or a part such as config.lr.",
    )
    ignore = click.option(
        "--ignore",
        metavar="FIELD",
        multiple=True,
        help="These may differ: hardware, config.name, metrics.lr, 'tensors.optimizer.*'.",
    )
    return match(ignore(command))


def report_options(command: Command) -> Command:
    output = click.option(
        "--output",
        metavar="FILE",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Also write the JSON report here.",
    )
    return output(json_option(command))


def check_output(output: Path | None) -> None:
    """Before the work, which may take hours. A slip must not cost a checkpoint or a record."""
    if output is None:
        return
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise UsageError(f"--output {output}: {output.parent} is not a folder that can be written")
    if output.exists() and not _is_replaceable(output):
        raise UsageError(f"--output {output}: that file exists and is not an earlier report")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(200)
    return not head or (b'"guard_version"' in head and b'"created_at"' in head)


def deliver(report: VerifyReport, output: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        lines = [line for checked in report.runs for line in _file_lines(checked)]
        for comparison in report.comparisons:
            lines += ["", *comparison_lines(comparison)]
        if (
            report.comparisons
            and not all(run.ok for run in report.runs)
            and all(c.ok for c in report.comparisons)
        ):
            lines.append(styled("But the files are not all as they were recorded.", "red"))
        emit([*lines, *_resume_lines(report)])
    if output:
        write_atomic(output, jsonio.encode(report, pretty=True))


def _resume_lines(report: VerifyReport) -> list[str]:
    if report.resume is None:
        return []
    if report.resume.unproven:
        return [styled(f"Resuming is not proven: {report.resume.unproven}.", "red")]
    step = report.resume.from_step
    what = "Killed and resumed" + ("" if step is None else f" from step {step}")
    if report.ok:
        return [styled(f"{what}: the script resumes exactly.", "green")]
    first = report.comparisons[0].first_difference
    if first and first.step is not None and step is not None and first.step <= step:
        return [f"{what}, but it differed by then, so the run itself does not repeat."]
    return [f"{what}. If a replay without --interrupt agrees, the resume is to blame."]


def _file_lines(checked: VerifiedRun) -> list[str]:
    faulty = [check for check in checked.files if check.outcome != "matches" or check.torn]
    rows = [_row(Path(checked.folder), check) for check in faulty]
    return [*table(rows), f"{styled(checked.run_id, 'bold')}  {_summary(checked.files)}"]


def _row(folder: Path, check: FileCheck) -> list[Cell]:
    path = place(folder / check.path)
    if check.outcome == "matches":
        return [Cell("torn", "yellow"), Cell(f"{path} (unchanged, but it was never whole)")]
    return [
        Cell(check.outcome, "red"),
        Cell(f"{path} ({check.problem})" if check.problem else path),
    ]


def _summary(checks: list[FileCheck]) -> str:
    faults = Counter(check.outcome for check in checks if check.outcome != "matches")
    files = plural(len(checks), "file")
    if faults:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in faults.items())
        return styled(f"of {files}, {counts}", "red")
    if any(check.artifact for check in checks):
        return styled(f"{files} unchanged", "green")
    if checks:
        return f"no checkpoints to check; {plural(len(checks), 'other file')} unchanged"
    return "nothing to check: it records no files"


@click.command()
@click.argument("references", metavar="[RUN]...", nargs=-1)
@field_options
@click.option(
    "--record",
    metavar="NAME",
    help="Take plain folders instead of runs, each with its hashes in the JSON file NAME.",
)
@report_options
@runs_dir_option
def verify(
    references: tuple[str, ...],
    match: tuple[str, ...],
    ignore: tuple[str, ...],
    record: str | None,
    output: Path | None,
    as_json: bool,
    runs_dir: Path,
) -> None:
    """Check runs' files against their hashes, and that the runs agree.

    RUN is an id, a unique prefix, a name or a folder. Left out, it is the newest run. Each run
    after the first is compared with the first: its inputs, its final metrics, and its checkpoints
    step by step. Exits 1 if a file has changed, the runs differ, or there is nothing to compare.

    \b
    Examples:
      guard verify baseline && cp out/final.pt /mnt/release/
      guard verify baseline again --ignore hardware --output proof.json
      guard verify --record training.json results/a results/b
    """
    fields = FieldFilter(match, ignore)
    if (match or ignore) and len(references) < 2:
        raise UsageError("--match and --ignore are for comparing; name at least two runs")
    check_output(output)
    runs = [] if record else [find_run(runs_dir, name) for name in references or [None]]
    with progress_bar() as on_progress:
        if record:
            report = verify_folders(
                list(map(Path, references or ["."])), record, fields, on_progress
            )
        else:
            report = verify_runs(runs, fields, on_progress)
    deliver(report, output, as_json)
    for run, checked in zip(runs, report.runs, strict=False):
        if not checked.ok and run.read_manifest().state in LIVE_STATES:
            say(f"{run.id} is still live, so it may have just replaced or pruned these itself")
    if not report.ok:
        raise click.exceptions.Exit(1)
