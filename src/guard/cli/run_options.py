"""What the commands that start a run share: the settings as options, and the session."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from guard.cli.common import progress_bar, say
from guard.core.errors import GuardError, StartError
from guard.runs.options import OPTIONS, Option
from guard.runs.settings import RawValue, Settings
from guard.supervisor.job import Job
from guard.supervisor.session import Session

# The `context_settings` of a command for which every word after the script is the script's.
OPTIONS_BEFORE_SCRIPT = {"allow_interspersed_args": False}

command_argument = click.argument(
    "command", nargs=-1, required=True, metavar="SCRIPT_OR_COMMAND [ARGS]..."
)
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
detach_option = click.option(
    "--detach", is_flag=True, help="Print the run's id and return; the run outlives the terminal."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Only show the command, and where it would write."
)


class RunCommand(click.Command):
    """A command with an option for each setting but those in `without`, listed by section.

    Its function takes them as `**parameters`, and reads them with `given_flags`.
    """

    def __init__(
        self,
        *args: Any,
        without: Collection[str] = (),
        default_name: str = "the script's name",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._settings = {
            o: _as_click(o, default_name if o.name == "name" else o.default)
            for o in OPTIONS.values()
            if o.name not in without
        }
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
    """The settings that were given on a RunCommand's command line, by option name."""
    flags: dict[str, RawValue] = {}
    for name in OPTIONS:
        value = parameters.get(name.replace("-", "_"))
        if value not in (None, (), False):
            flags[name] = list(value) if isinstance(value, tuple) else str(value)
    return flags


def _as_click(option: Option, default: str | None) -> click.Option:
    if option.metavar is None:
        return click.Option([f"--{option.name}"], is_flag=True, help=option.help)
    return click.Option(
        [f"--{option.name}"],
        metavar=option.metavar,
        multiple=option.many,
        help=f"{option.help}  [default: {default}]" if default else option.help,
    )


def typed_job(
    command: tuple[str, ...], parameters: dict[str, Any], run_id: str | None = None
) -> Job:
    """The job that was typed on the command line, in this directory and environment."""
    settings = Settings(given_flags(parameters), Path.cwd())
    return Job(
        command=list(command), settings=settings, environment=dict(os.environ), run_id=run_id
    )


def runs_dir_of(flags: dict[str, RawValue]) -> Path:
    """The runs folder. This also validates the flags, so that a typo is the first error shown."""
    return Settings(flags, Path.cwd()).runs_dir


def fetch(flags: dict[str, RawValue], reference: str | None) -> None:
    """Pull the run and its checkpoint from a remote, if they are not on this machine."""
    from guard.launch.fetch import fetch_run

    settings = Settings(flags, Path.cwd())
    with progress_bar() as on_progress:
        fetch_run(settings, settings.runs_dir, reference, say, on_progress)


def open_session(flags: dict[str, RawValue], *, detach: bool = False) -> Session:
    return new_session(quiet=Settings(flags, Path.cwd()).quiet, detach=detach)


def new_session(*, quiet: bool, detach: bool) -> Session:
    """With `detach`, it returns only in the new process that supervises the run."""
    if not detach:
        return Session(quiet=quiet, progress=progress_bar)

    from guard.launch.detach import detached_session

    return detached_session(quiet=quiet, progress=progress_bar)


@contextmanager
def as_start_errors() -> Iterator[None]:
    """Make guard's own errors exit 125 instead of 1, which could be the script's exit status."""
    try:
        yield
    except GuardError as error:
        raise StartError(str(error)) if error.exit_code == 1 else error from None
