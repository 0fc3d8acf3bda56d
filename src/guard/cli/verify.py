"""guard verify: whether runs' files are still the ones recorded, and whether the runs agree."""

from pathlib import Path

import click

from guard.cli.common import runs_dir_option, say
from guard.cli.progress import progress_bar
from guard.cli.verdicts import check_output, deliver, field_options, report_options
from guard.core.errors import UsageError
from guard.runs.lookup import find_run
from guard.runs.records import LIVE_STATES
from guard.workflows.compare.fields import Fields
from guard.workflows.compare.report import verify_folders, verify_runs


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
    fields = Fields(match, ignore)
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
