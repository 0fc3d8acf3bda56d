"""guard verify, diff and which, and the options that guard replay shares with them."""

import os
from pathlib import Path

import click

from guard.cli.common import (
    Callback,
    json_option,
    print_json,
    print_styled,
    progress_bar,
    runs_dir_option,
    say,
    with_run_help,
)
from guard.core import jsonio, permissions
from guard.core.atomic import write_atomic
from guard.core.errors import UsageError
from guard.runs.lookup import find_run
from guard.runs.records import LIVE_STATES
from guard.verify.compare import diff_named, verify_folders, verify_runs
from guard.verify.fields import FieldFilter
from guard.verify.findings import VerifyReport
from guard.verify.which import find_origins
from guard.views.verify import diff_lines, verify_lines, which_lines


def field_options(command: Callback) -> Callback:
    match = click.option(
        "--match",
        metavar="FIELD",
        multiple=True,
        help="Of the inputs, metrics, tensors or values, only these must agree: code, config.lr, "
        "metrics.loss, 'tensors.model.*'.",
    )
    ignore = click.option(
        "--ignore",
        metavar="FIELD",
        multiple=True,
        help="These may differ: hardware, config.name, metrics.lr, 'tensors.optimizer.*'.",
    )
    return match(ignore(command))


def report_options(command: Callback) -> Callback:
    output = click.option(
        "--output",
        metavar="FILE",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Also write the JSON report here.",
    )
    return output(json_option(command))


def check_output(output: Path | None) -> None:
    """Check --output before the work, which may take hours, so that a typo overwrites nothing."""
    if output is None:
        return
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise UsageError(f"--output {output}: {output.parent} is not a folder that can be written")
    if output.exists() and not _is_replaceable(output):
        raise UsageError(f"--output {output}: that file exists and is not an earlier report")


def _is_replaceable(path: Path) -> bool:
    """Whether the file is empty or an earlier report."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(200)
    return not head or (b'"guard_version"' in head and b'"created_at"' in head)


def print_report(report: VerifyReport, output: Path | None, as_json: bool) -> None:
    """Print the report, and also write it as JSON to `output` if there is one."""
    if as_json:
        print_json(report)
    else:
        print_styled(verify_lines(report))
    if output:
        modes = (permissions.for_copy(run.manifest, output.parent) for run in report.runs)
        write_atomic(output, jsonio.encode(report, pretty=True), mode=permissions.strictest(modes))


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
@with_run_help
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

    {RUN} Each run after the first is compared with the first: its inputs, its final metrics, and
    its checkpoints step by step. Exits 1 if a file has changed, the runs differ, or there is
    nothing to compare.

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
    print_report(report, output, as_json)
    for run, checked in zip(runs, report.runs, strict=False):
        if not checked.ok and run.read_manifest().state in LIVE_STATES:
            say(f"{run.id} is still live, so it may have just replaced or pruned these itself")
    if not report.ok:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@field_options
@json_option
@runs_dir_option
def diff(
    first: str,
    second: str,
    match: tuple[str, ...],
    ignore: tuple[str, ...],
    as_json: bool,
    runs_dir: Path,
) -> None:
    """Show how two runs or checkpoints differ, with the code diff.

    A and B are each a RUN, a RUN@STEP, RUN@last or RUN@best, or a checkpoint's file or folder. A
    whole run that is set beside one checkpoint stands for its last. Exits 1 unless they agree.

    \b
    Examples:
      guard diff baseline lower-lr
      guard diff baseline@400 ~/Downloads/model.safetensors
    """
    with progress_bar() as on_progress:
        comparison = diff_named(runs_dir, first, second, FieldFilter(match, ignore), on_progress)
    if as_json:
        print_json(comparison)
    else:
        print_styled(diff_lines(comparison))
    if not comparison.ok:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@json_option
@runs_dir_option
def which(file: Path, as_json: bool, runs_dir: Path) -> None:
    """Name the run and step that made a file.

    FILE is a checkpoint, a checkpoint's folder or one file from it, or a result of up to 4 MiB
    from a run's output folder. It is known by its bytes, so it may have been renamed or copied.
    Exits 1 if no run recorded it.

    \b
    Example:
      guard which ~/Downloads/final_v2.pt
    """
    with progress_bar() as on_progress:
        origins, problems = find_origins(runs_dir, file, on_progress)
    if as_json:
        print_json(origins)
    elif origins:
        print_styled(which_lines(origins))
    for problem in problems:
        say(problem)
    if not origins:
        say(f"no run in {runs_dir} recorded the bytes of {file}")
        raise click.exceptions.Exit(1)
