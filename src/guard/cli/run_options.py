"""The settings of a run, as the options of a command.

What the commands that run a recorded job have in common.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from guard.cli.common import say
from guard.cli.progress import progress_bar
from guard.core.errors import GuardError, StartError
from guard.runs.options import OPTIONS, Option
from guard.runs.settings import RawValue, Settings
from guard.supervisor.session import Session

secret_option = click.option(
    "--secret",
    "secrets",
    metavar="KEY=VALUE",
    multiple=True,
    help="A value that was left out of the record, if the environment does not have it.",
)
in_place_option = click.option(
    "--in-place", is_flag=True, help="Let it write over the original's checkpoints."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Only show the command, and where it would write."
)


class RunCommand(click.Command):
    """A command that takes the settings as well as its own options, and lists them by section."""

    def __init__(self, *args: Any, without: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = {o: _as_click(o) for o in OPTIONS.values() if o.name not in without}
        self._own = [param for param in self.params if isinstance(param, click.Option)]
        self.params += self._settings.values()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        by_section = groupby(self._settings, key=lambda option: option.section)
        sections: list[tuple[str, list[click.Option]]] = [("Options", self._own)]
        sections += [(title, [self._settings[o] for o in options]) for title, options in by_section]
        for title, params in sections:
            if rows := [row for param in params if (row := param.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl([(f"{flag:22}", text) for flag, text in rows])


def given_flags(parameters: dict[str, Any]) -> dict[str, RawValue]:
    """Those of a RunCommand's parameters that are settings and were given, by name."""
    flags: dict[str, RawValue] = {}
    for name in OPTIONS:
        value = parameters.get(name.replace("-", "_"))
        if value not in (None, (), False):
            flags[name] = list(value) if isinstance(value, tuple) else str(value)
    return flags


def _as_click(option: Option) -> click.Option:
    if option.metavar is None:
        return click.Option([f"--{option.name}"], is_flag=True, help=option.help)
    default = f"  [default: {option.default}]" if option.default else ""
    return click.Option(
        [f"--{option.name}"],
        metavar=option.metavar,
        multiple=option.many,
        help=option.help + default,
    )


def runs_dir_of(flags: dict[str, RawValue]) -> Path:
    """Also checks the flags, so that a mistyped one is the first thing to be said."""
    return Settings(flags, Path.cwd()).runs_dir


def fetch(flags: dict[str, RawValue], reference: str | None) -> None:
    """Get the run and checkpoint from a remote, if they are not here."""
    from guard.launch.fetch import fetch_run

    settings = Settings(flags, Path.cwd())
    with progress_bar() as on_progress:
        fetch_run(settings, settings.runs_dir, reference, say, on_progress)


def open_session(flags: dict[str, RawValue]) -> Session:
    return Session(quiet=Settings(flags, Path.cwd()).quiet, progress=progress_bar)


@contextmanager
def starting() -> Iterator[None]:
    """A refusal exits 125, because 1 could be the script's own."""
    try:
        yield
    except GuardError as error:
        raise StartError(str(error)) if error.exit_code == 1 else error from None
