"""Options and output that commands share."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from guard.core import jsonio
from guard.core.errors import UsageError
from guard.core.paths import real_path
from guard.core.text import guard_message, printable
from guard.runs.lookup import default_runs_dir
from guard.runs.settings import Settings


def _runs_dir(ctx: click.Context, param: click.Parameter, flag: str | None) -> Path:
    if given := flag or os.environ.get("GUARD_RUNS_DIR"):
        return real_path(os.path.expanduser(given))
    try:
        return Settings({}, Path.cwd()).runs_dir
    except UsageError as error:  # a typo in guard.toml must not keep anyone from stopping a run
        say(f"warning: {error}")
        return default_runs_dir(Path.cwd())


# Passes the command `runs_dir: Path`: absolute, and not necessarily there yet.
runs_dir_option = click.option(
    "--runs-dir",
    metavar="DIR",
    callback=_runs_dir,
    help="Where runs are kept.  [default: the nearest guard-runs]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_argument = click.argument("reference", metavar="[RUN]", required=False)


def say(*lines: str) -> None:
    """guard's own words, which go to stderr."""
    click.echo(guard_message(*lines), err=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print to stdout, with control characters spelled out."""
    for line in lines:
        click.echo(printable(line))


def print_json(value: object, *, pretty: bool = True) -> None:
    sys.stdout.buffer.write(jsonio.encode(value, pretty=pretty))
    sys.stdout.buffer.flush()
