"""guard profile: this machine, and the settings that are safe on it."""

import os
from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    print_styled,
    say,
)
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError, StartError, UsageError
from guard.core.paths import real_path, shown, upward
from guard.machine.profile import HardwareProfile, take_profile
from guard.provenance.interpreter import choose_python
from guard.runs.lookup import default_runs_dir
from guard.runs.settings import Settings
from guard.views.machine import profile_lines, profile_toml


@click.command()
@click.option("--write", is_flag=True, help="Save the settings as the project's guard.toml.")
@click.option("--force", is_flag=True, help="Let --write replace a guard.toml.")
@click.option("--python", metavar="PATH", help="Whose torch to show.  [default: as for guard exec]")
@json_option
def profile(write: bool, force: bool, python: str | None, as_json: bool) -> None:
    """Show this machine, and the settings that are safe on it.

    \b
    Example:
      guard profile --write
    """
    if force and not write:
        raise UsageError("--force means nothing without --write")
    cwd = Path.cwd()
    files = [folder / "guard.toml" for folder in upward(cwd)]
    file = next(filter(os.path.lexists, files), files[0])
    if write and not force and os.path.lexists(file):
        raise GuardError(f"{shown(file)} exists; to replace it, add --force")
    found = _profile_for(python, cwd, replacing=force)
    if as_json:
        print_json(found)
    else:
        print_styled(profile_lines(found))
    if write:
        write_atomic(real_path(file), profile_toml(found).encode())
        say(f"wrote {shown(file)}.")


def _profile_for(python: str | None, cwd: Path, *, replacing: bool) -> HardwareProfile:
    """Profile with the project's settings, ignoring a broken guard.toml that is being replaced."""
    try:
        settings = Settings({} if python is None else {"python": python}, cwd)
        python, runs_dir = settings.python, settings.runs_dir
    except UsageError:
        if not replacing:
            raise
        runs_dir = default_runs_dir(cwd)
    try:
        python = choose_python(python, cwd)
    except StartError as error:
        if python is not None:
            raise UsageError(str(error)) from None
    return take_profile(python, cwd, runs_dir)
