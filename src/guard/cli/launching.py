"""What the commands that run a recorded job have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from guard.cli.common import say
from guard.cli.progress import progress_bar
from guard.core.errors import GuardError, StartError
from guard.runs.settings import Settings, Typed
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


def runs_dir_of(flags: dict[str, Typed]) -> Path:
    """Also checks the flags, so that a mistyped one is the first thing to be said."""
    return Settings(flags, Path.cwd()).runs_dir


def fetch(flags: dict[str, Typed], reference: str | None) -> None:
    """Get the run and checkpoint from a remote, if they are not here."""
    from guard.workflows import fetching

    settings = Settings(flags, Path.cwd())
    with progress_bar() as on_progress:
        fetching.fetch(settings, settings.runs_dir, reference, say, on_progress)


def open_session(flags: dict[str, Typed]) -> Session:
    return Session(quiet=Settings(flags, Path.cwd())["quiet"], progress=progress_bar)


@contextmanager
def starting() -> Iterator[None]:
    """A refusal exits 125, because 1 could be the script's own."""
    try:
        yield
    except GuardError as error:
        raise StartError(str(error)) if error.exit_code == 1 else error from None
