"""What commands share: common options, printing, and the progress bar."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from guard.core import jsonio
from guard.core.errors import GuardError, UsageError
from guard.core.paths import real_path
from guard.core.progress import OnProgress
from guard.core.text import guard_message, printable
from guard.runs.lookup import default_runs_dir
from guard.runs.settings import Settings

Callback = TypeVar("Callback", bound=Callable[..., Any])  # the function of a click command

_RUN_HELP = "RUN is an id, a unique prefix, a name or a folder. Left out, it is the newest run."
_PROGRESS_DELAY_S = 0.7  # quicker work shows no bar, and never pays for importing rich


def chosen_runs_dir(ctx: click.Context, param: click.Parameter | None, flag: str | None) -> Path:
    if given := flag or os.environ.get("GUARD_RUNS_DIR"):
        return real_path(os.path.expanduser(given))
    try:
        return Settings({}, Path.cwd()).runs_dir
    except UsageError as error:  # a typo in guard.toml must not keep anyone from stopping a run
        if not ctx.resilient_parsing:  # which is for a shell's completion
            warn(str(error))
        return default_runs_dir(Path.cwd())


# Passes the command `runs_dir: Path`: absolute, and not necessarily there yet.
runs_dir_option = click.option(
    "--runs-dir",
    metavar="DIR",
    callback=chosen_runs_dir,
    help="Where runs are kept.  [default: the nearest guard-runs]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
sweep_option = click.option("--sweep", metavar="NAME", help="Every run of this sweep.")
run_argument = click.argument("reference", metavar="[RUN]", required=False)


def with_run_help(callback: Callback) -> Callback:
    """Replace {RUN} in a command's docstring with the explanation of its RUN argument."""
    callback.__doc__ = callback.__doc__ and callback.__doc__.replace("{RUN}", _RUN_HELP)
    return callback


def say(*lines: str) -> None:
    """Print a message of guard's own to stderr."""
    click.echo(guard_message(*lines), err=True)


def warn(text: str, *more_lines: str) -> None:
    say(f"warning: {text}", *more_lines)


def require_plots(command: str, *modules: str) -> None:
    """Raise GuardError unless these modules of the plots extra are installed."""
    from importlib.util import find_spec

    if missing := [name for name in modules if find_spec(name) is None]:
        raise GuardError(
            f"{command} needs {missing[0]}, which is in guard's plots extra. In a clone of guard, "
            'run: pip install ".[plots]"'
        )


def can_ask() -> bool:
    """Whether there is a terminal on which to put a question, and to read its answer."""
    return os.isatty(0) and os.isatty(2)


def print_styled(lines: Iterable[str]) -> None:
    """Print lines that `views.text` has escaped and styled. Only a terminal gets the colours."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    click.echo("\n".join(lines), color=False if plain else None)


def print_lines(lines: Iterable[str]) -> None:
    """Print plain lines to stdout, with control characters escaped."""
    for line in lines:
        click.echo(printable(line))


def print_json(value: object, *, pretty: bool = True) -> None:
    sys.stdout.buffer.write(jsonio.encode(value, pretty=pretty))
    sys.stdout.buffer.flush()


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Yield a progress callback. The bar shows only on a terminal, after a delay, and is erased."""
    first_report: float | None = None
    draw: OnProgress | None = None

    def report(label: str, done_bytes: int, total_bytes: int) -> None:
        nonlocal first_report, draw
        first_report = first_report or time.monotonic()
        if (
            draw is None
            and time.monotonic() - first_report > _PROGRESS_DELAY_S
            and sys.stderr.isatty()
        ):
            draw = stack.enter_context(_rich_bar())
        if draw:
            draw(label, done_bytes, total_bytes)

    with ExitStack() as stack:
        yield report


@contextmanager
def _rich_bar() -> Iterator[OnProgress]:
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", visible=False)

        def draw(label: str, done_bytes: int, total_bytes: int) -> None:
            # Once it has been full, a bar gives no time left until it is reset.
            change = bar.reset if bar.finished and done_bytes < total_bytes else bar.update
            text = printable(label)
            change(task, description=text, completed=done_bytes, total=total_bytes, visible=True)

        yield draw
