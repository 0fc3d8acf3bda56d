"""guard report: runs as one HTML page."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click

from guard.cli.common import runs_dir_option, say, sweep_option
from guard.core import permissions
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError, UsageError
from guard.core.paths import shown
from guard.manage.ranking import rank_runs
from guard.runs.lookup import find_run
from guard.runs.run import RunFolder
from guard.runs.sweeps import selected_runs
from guard.supervisor.recovery import read_or_recover
from guard.views.timeline import COLOURS, read_reported_runs

_MARKER = "<!doctype html>\n<!-- guard report -->\n"  # identifies a file as a report


@click.command()
@click.argument("references", metavar="[RUN]...", nargs=-1)
@sweep_option
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Where to write it; - for stdout.  [default: in the first run's folder]",
)
@click.option("--force", is_flag=True, help="Replace a file that is not an earlier report.")
@runs_dir_option
def report(
    references: tuple[str, ...], sweep: str | None, output: str | None, force: bool, runs_dir: Path
) -> None:
    """Write an HTML page of one run, or several side by side.

    The page needs no other file and no network. Its path is printed. It has room for eight runs, so
    of a larger sweep it shows the best eight.

    \b
    Example:
      guard report baseline wider -o comparison.html
    """
    if find_spec("matplotlib") is None:
        raise GuardError(
            "a report needs matplotlib, which is guard's plots extra. In a clone of guard, run: "
            'pip install ".[plots]"'
        )
    runs = selected_runs(runs_dir, references, sweep) or [find_run(runs_dir, None)]
    note = None
    if sweep is not None and len(runs) > len(COLOURS):
        runs, note = _best_of_sweep(sweep, runs)
    if len(runs) > len(COLOURS):
        raise UsageError(f"a report shows at most {len(COLOURS)} runs, and these are {len(runs)}")
    default = runs[0].path / ("report.html" if len(runs) == 1 else "comparison.html")
    path = None if output == "-" else Path(os.path.realpath(output or default))
    if path:
        _check_target(path, force)

    from guard.views.report import report_page  # imports matplotlib

    reported = read_reported_runs(runs)
    data = report_page(reported, _MARKER, note).encode()
    if note:
        say(note)
    if path:
        _write(path, data, permissions.strictest(r.view.manifest.file_mode for r in reported))
    sys.stdout.buffer.write(os.fsencode(shown(path)) + b"\n" if path else data)
    sys.stdout.buffer.flush()


def _best_of_sweep(sweep: str, runs: list[RunFolder]) -> tuple[list[RunFolder], str]:
    """As many of its runs as a report has room for, and a sentence that says which they are."""
    manifests = {run: read_or_recover(run) for run in runs}
    completed = {run: found for run, found in manifests.items() if found.state == "completed"}
    best, parts = [], []
    with suppress(GuardError):  # none has completed, or logged a loss or a score
        ranking = rank_runs(completed)
        best = list(ranking.values)[: len(COLOURS)]
        parts.append(f"the best {len(best)} that completed, by {ranking}")
    unranked = sorted((r for r in runs if r not in best), key=lambda r: not manifests[r].attempts)
    if others := unranked[: len(COLOURS) - len(best)]:
        parts.append(f"the first {len(others)} that cannot be ranked")
    return [
        *best,
        *others,
    ], f"Of the {len(runs):,} runs of {sweep}, this shows {', and '.join(parts)}."


def _check_target(path: Path, force: bool) -> None:
    """Refuse to overwrite anything but an earlier report, unless forced."""
    if not path.exists():
        return
    if not path.is_file():
        raise UsageError(f"{shown(path)} is not a file; name one with -o, or - for stdout")
    with path.open("rb") as file:
        if not force and file.read(len(_MARKER)) not in (b"", _MARKER.encode()):
            raise GuardError(f"{shown(path)} exists, and is no report; to replace it, add --force")


def _write(path: Path, data: bytes, mode: int) -> None:
    try:
        write_atomic(path, data, sync=False, mode=mode)
    except OSError as error:
        raise GuardError(f"cannot write {shown(path)}: {error.strerror}; see -o") from None
