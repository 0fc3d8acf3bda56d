"""Options and output that commands share."""

import sys
from pathlib import Path

import click

from guard.core import jsonio
from guard.core.text import printable
from guard.runs.lookup import default_runs_dir


def _runs_dir(ctx: click.Context, param: click.Parameter, flag: str | None) -> Path:
    return default_runs_dir(Path.cwd()) if flag is None else Path(flag).resolve()


# Passes the command `runs_dir: Path`: absolute, and not necessarily there yet.
runs_dir_option = click.option(
    "--runs-dir",
    metavar="DIR",
    envvar="GUARD_RUNS_DIR",
    callback=_runs_dir,
    help="Where runs are kept.  [default: the nearest guard-runs]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_argument = click.argument("reference", metavar="[RUN]", required=False)


def say(message: str) -> None:
    """guard's own words, which go to stderr."""
    click.echo(f"guard: {printable(message)}", err=True)


def print_json(value: object, *, pretty: bool = True) -> None:
    sys.stdout.buffer.write(jsonio.encode(value, pretty=pretty))
    sys.stdout.buffer.flush()
