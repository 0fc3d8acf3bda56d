"""guard stack."""

from pathlib import Path

import click

from guard.cli.common import json_option, print_json, print_lines, run_argument, runs_dir_option
from guard.manage.control import run_to_control, stacks_of
from guard.runs.stacks import name_of, where


@click.command()
@run_argument
@json_option
@runs_dir_option
def stack(reference: str | None, as_json: bool, runs_dir: Path) -> None:
    """Print each trainer's Python stack, to see where a run hangs."""
    stacks = stacks_of(run_to_control(runs_dir, reference))
    if as_json:
        print_json(stacks)
        return
    lines = []
    for one in stacks:
        lines.append(f"{name_of(one)}, most recent call last:")
        lines += (f'  File "{f.file}", line {f.line}, in {f.function}' for f in one.frames)
    print_lines([*lines, "", *(f"{phrase[0].upper()}{phrase[1:]}." for phrase in where(stacks))])
