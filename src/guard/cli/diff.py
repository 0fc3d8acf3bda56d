"""guard diff: how two runs, or two checkpoints, differ."""

import os
from pathlib import Path

import click

from guard.cli.common import json_option, print_json, runs_dir_option
from guard.cli.progress import progress_bar
from guard.cli.verify import field_options
from guard.core.errors import GuardError
from guard.core.paths import real_path
from guard.core.progress import OnProgress
from guard.launch.selection import choose_checkpoint
from guard.runs.pick import find_run_and_pick
from guard.verify.compare import check_fields, compare
from guard.verify.fields import FieldFilter
from guard.verify.sides import Side, side_of_path, side_of_run
from guard.views.comparison import comparison_lines
from guard.views.text import emit, section, styled

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@field_options
@json_option
@runs_dir_option
def diff(
    first: str,
    second: str,
    match: tuple[str, ...],
    ignore: tuple[str, ...],
    as_json: bool,
    runs_dir: Path,
) -> None:
    """Show how two runs or checkpoints differ, with the code diff.

    A and B are each a RUN, a RUN@STEP, RUN@last or RUN@best, or a checkpoint's file or folder. A
    whole run that is set beside one checkpoint stands for its last. Exits 1 unless they agree.

    \b
    Examples:
      guard diff baseline lower-lr
      guard diff baseline@400 ~/Downloads/model.safetensors
    """
    fields = FieldFilter(match, ignore)
    with progress_bar() as on_progress:
        a, b = (_side(runs_dir, name, on_progress) for name in (first, second))
        if a.lone != b.lone:
            a, b = map(_last_checkpoint, (a, b))
        check_fields(fields, [a, b])
        comparison = compare(a, b, fields, on_progress, with_diff=True)
    if as_json:
        print_json(comparison)
    else:
        patch = (comparison.code_diff or "").removesuffix("\n").split("\n")
        code = [styled(line.expandtabs(), _DIFF_STYLES.get(line[0])) for line in patch if line]
        emit([*comparison_lines(comparison), *section("Code", code)])
    if not comparison.ok:
        raise click.exceptions.Exit(1)


def _side(runs_dir: Path, name: str, on_progress: OnProgress) -> Side:
    if os.path.isfile(name) or _is_checkpoint_folder(runs_dir, name):
        return side_of_path(Path(name), on_progress)
    run, pick = find_run_and_pick(runs_dir, name)
    return side_of_run(run, None if pick is None else choose_checkpoint(run, pick))


def _is_checkpoint_folder(runs_dir: Path, name: str) -> bool:
    """A run's name wins over a folder of the same name, which `./name` asks for."""
    if not os.path.isdir(name):
        return False
    try:
        run, _ = find_run_and_pick(runs_dir, name)
        manifest = run.read_manifest()
    except GuardError:
        return not os.path.exists(Path(name, "checkpoints.jsonl"))  # or it is a damaged run
    return run.path != real_path(name) and name not in (run.id, manifest.name)


def _last_checkpoint(side: Side) -> Side:
    if side.lone or not side.run:
        return side
    return side_of_run(side.run, choose_checkpoint(side.run, "last"))
