"""guard report: runs as one HTML page."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from guard.cli.common import require_plots, runs_dir_option, sweep_option
from guard.core import permissions
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError, UsageError
from guard.core.paths import shown
from guard.runs.lookup import find_run
from guard.runs.run import RecordError, RunFolder
from guard.runs.sweeps import selected_runs


@click.command()
@click.argument("references", metavar="[RUN]...", nargs=-1)
@sweep_option
@click.option(
    "--group-by",
    metavar="NAMES",
    multiple=True,
    help="Average the runs that agree in these.  [default: all that differ but the seed]",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Where to write it; - for stdout.  [default: in the first run's folder]",
)
@click.option("--force", is_flag=True, help="Replace a file that is not an earlier report.")
@runs_dir_option
def report(
    references: tuple[str, ...],
    sweep: str | None,
    group_by: tuple[str, ...],
    output: str | None,
    force: bool,
    runs_dir: Path,
) -> None:
    """Write an HTML page of one run, several, or a sweep.

    The page needs no other file, no script and no network. Its path is printed. Up to eight runs
    are shown side by side. A sweep, or more runs, get a table, and means with their bands.

    \b
    Examples:
      guard report baseline wider -o comparison.html
      guard report --sweep lr-search
    """
    require_plots("guard report", "matplotlib", "jinja2")
    from guard.web.report import MARKER, report_page

    runs = selected_runs(runs_dir, references, sweep) or [find_run(runs_dir, None)]
    default = runs[0].path / ("report.html" if len(runs) == 1 else "comparison.html")
    path = None if output == "-" else Path(os.path.realpath(output or default))
    if path:
        _check_target(path, MARKER.encode(), force)
    data = report_page(runs, sweep, group_by).encode()
    if path:
        _write(path, data, permissions.strictest(_file_modes(runs)))
    sys.stdout.buffer.write(os.fsencode(shown(path)) + b"\n" if path else data)
    sys.stdout.buffer.flush()


def _file_modes(runs: list[RunFolder]) -> Iterator[int]:
    for run in runs:
        with suppress(RecordError):  # the page then has nothing of its config
            yield run.read_manifest().file_mode


def _check_target(path: Path, marker: bytes, force: bool) -> None:
    """Refuse to overwrite anything but an earlier report, unless forced."""
    if not path.exists():
        return
    if not path.is_file():
        raise UsageError(f"{shown(path)} is not a file; name one with -o, or - for stdout")
    with path.open("rb") as file:
        if not force and file.read(len(marker)) not in (b"", marker):
            raise GuardError(f"{shown(path)} exists, and is no report; to replace it, add --force")


def _write(path: Path, data: bytes, mode: int) -> None:
    try:
        write_atomic(path, data, sync=False, mode=mode)
    except OSError as error:
        raise GuardError(f"cannot write {shown(path)}: {error.strerror}; see -o") from None
