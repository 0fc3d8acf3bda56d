"""guard logs: what a run's script printed."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from guard.cli.common import (
    run_argument,
    runs_dir_option,
    say,
    with_run_help,
)
from guard.runs.lookup import find_run
from guard.runs.run import RecordError
from guard.views.logs import log_folder, read_output


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--node", type=int, default=0, metavar="N", help="That node's, of a run on several.")
@runs_dir_option
@with_run_help
def logs(reference: str | None, follow: bool, node: int, runs_dir: Path) -> None:
    """Print what a run's script printed, byte for byte.

    {RUN}

    \b
    Example:
      guard logs -f
    """
    folder = log_folder(find_run(runs_dir, reference), node)
    with suppress(RecordError):  # a log can be read without its manifest
        if (attempts := folder.read_manifest().attempts) and attempts[0].attached:
            say("guard attached to a running process, so it has none of that process's output.")
            follow = follow and len(attempts) > 1
    for chunk in read_output(folder, follow=follow, on_gap=_warn_of_gap):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _warn_of_gap() -> None:
    say("the log rotated faster than it was read, so some output may be missing; see --max-log")
