"""guard which: the run and step that made a file."""

from pathlib import Path

import click

from guard.cli.common import json_option, print_json, runs_dir_option, say
from guard.cli.progress import progress_bar
from guard.verify import which as workflow
from guard.verify.which import FileOrigin
from guard.views.text import Cell, emit, table
from guard.views.wording import ago, place


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@json_option
@runs_dir_option
def which(file: Path, as_json: bool, runs_dir: Path) -> None:
    """Name the run and step that made a file.

    FILE is a checkpoint, a checkpoint's folder or one file from it. It is known by its bytes, so
    it may have been renamed or copied. Exits 1 if no run recorded it.

    \b
    Example:
      guard which ~/Downloads/final_v2.pt
    """
    with progress_bar() as report:
        makers, problems = workflow.which(runs_dir, file, report)
    if as_json:
        print_json(makers)
    elif makers:
        emit(table([_row(maker) for maker in makers]))
    for problem in problems:
        say(problem)
    if not makers:
        say(f"no run in {runs_dir} recorded the bytes of {file}")
        raise click.exceptions.Exit(1)


def _row(maker: FileOrigin) -> list[Cell]:
    caveats = ["torn"] * (maker.state == "torn") + ["owner unknown"] * (not maker.owner_known)
    return [
        Cell(maker.run_id, "bold"),
        Cell("" if maker.step is None else f"step {maker.step}"),
        Cell(place(Path(maker.path))),
        Cell(ago(maker.written_at) if maker.written_at else ""),
        Cell(", ".join(caveats), "yellow"),
    ]
