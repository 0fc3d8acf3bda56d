"""guard push and guard pull."""

import os
from functools import partial
from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    progress_bar,
    runs_dir_option,
    say,
)
from guard.core.errors import GuardError, UsageError
from guard.core.text import plural
from guard.core.units import format_size
from guard.launch.fetch import checkpoint_to_pull, take_over_run
from guard.remotes.pull import all_checkpoints, pull_run
from guard.remotes.push import push_run
from guard.remotes.remote import Remote
from guard.runs.addresses import is_name
from guard.runs.lookup import find_run
from guard.runs.pick import split_pick
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.supervisor.recovery import read_with_all_saves


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN]... [REMOTE]")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Send every checkpoint that is on disk, and a snapshot even if it holds a secret.",
)
@click.option("--force", is_flag=True, help="Replace a copy there that has other work.")
@json_option
@runs_dir_option
def push(
    words: tuple[str, ...], everything: bool, force: bool, as_json: bool, runs_dir: Path
) -> None:
    """Copy runs and their checkpoints to a remote.

    It sends the record, the snapshot, the resume point, recent weights and all that the store holds
    for the run, less what the remote has. REMOTE is a name under [remotes] in guard.toml, a
    folder, s3://BUCKET/FOLDER, sftp://USER@HOST/FOLDER or wandb://ENTITY/PROJECT.

    \b
    Example:
      guard push baseline s3://my-bucket/runs
    """
    references, remote = _parse_runs_and_remote(words, runs_dir)
    runs = {run.id: run for run in map(partial(find_run, runs_dir), references or [None])}
    results = []
    with remote:
        for run in runs.values():
            read_with_all_saves(run)  # so that a run whose supervisor died is pushed as lost
            with progress_bar() as on_progress:
                pushed = push_run(
                    run, remote, everything=everything, force=force, on_progress=on_progress
                )
            results.append(pushed)
            held = _count(pushed.checkpoints, pushed.snapshot)
            sent = f"{format_size(pushed.sent_bytes)} sent; it has {held}"
            done = f"pushed {run.id} to {remote.name}: {sent}."
            say(done if pushed.changed else f"{remote.name} already has {run.id}.")
    if as_json:
        print_json(results)
    if problems := [problem for pushed in results for problem in pushed.problems]:
        raise GuardError("\n".join(problems))


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN[@STEP]] [REMOTE]")
@click.option("--take-over", is_flag=True, help="Its machine is gone: end it, to resume it here.")
@click.option("--force", is_flag=True, help="Replace a copy here that has other work.")
@json_option
@runs_dir_option
def pull(
    words: tuple[str, ...], take_over: bool, force: bool, as_json: bool, runs_dir: Path
) -> None:
    """Fetch a run and its checkpoints from a remote.

    Everything is checked, goes into the runs folder only, and is not run. With @STEP, @last, @best
    or @snapshot, only that one comes. The project that you pull in stands in for the run's own.

    \b
    Example:
      guard pull baseline s3://my-bucket/runs
    """
    references, remote = _parse_runs_and_remote(words, runs_dir)
    if len(references) > 1:
        raise UsageError("pull takes one run, and then the remote")
    name, pick = split_pick(references[0] if references else None)
    choose = all_checkpoints if pick is None else partial(checkpoint_to_pull, pick)
    with remote, progress_bar() as on_progress:
        pulled = pull_run(
            name,
            remote,
            runs_dir,
            Path.cwd(),
            choose=choose,
            with_snapshot=pick in (None, "snapshot"),
            force=force,
            on_progress=on_progress,
        )
    received = (
        f"{format_size(pulled.received_bytes)}, with {_count(pulled.checkpoints, pulled.snapshot)}"
    )
    done = f"pulled {pulled.run_id} from {remote.name}: {received}."
    say(done if pulled.changed else f"{remote.name} has nothing new of {pulled.run_id}.")
    if take_over:
        take_over_run(RunFolder(Path(pulled.path)), say, at_once=True)
    if as_json:
        print_json(pulled)
    if pick is not None and not (pulled.checkpoints or pulled.snapshot):
        raise GuardError(f"{remote.name} has no checkpoint {pulled.run_id}@{pick}")


def _parse_runs_and_remote(
    words: tuple[str, ...], runs_dir: Path
) -> tuple[list[str | None], Remote]:
    """The last word is the remote, unless it can only be a run and there is a default."""
    settings, references = Settings({"runs-dir": str(runs_dir)}, Path.cwd()), list(words)
    if words and _is_remote(words[-1], settings):
        name = references.pop()
    elif settings.default_remote and not _ends_with_unknown_name(words, runs_dir):
        name = settings.default_remote
    elif len(words) > 1:
        name = references.pop()  # remote_address refuses it, and lists the known remotes
    else:
        raise UsageError('name a remote, or set one in guard.toml: remote = "s3://BUCKET/FOLDER"')
    if any("://" in reference for reference in references):
        raise UsageError("the remote goes last, after the runs")
    return [*references], Remote(settings.remote_address(name), name)


def _is_remote(word: str, settings: Settings) -> bool:
    is_path = "/" in word or word in (".", "..", "~")
    is_run = os.path.exists(os.path.join(word, "manifest.json"))
    return word in settings.remotes or ":" in word or (is_path and not is_run)


def _ends_with_unknown_name(words: tuple[str, ...], runs_dir: Path) -> bool:
    """Whether the last of several words names no run, and so is most likely a mistyped remote."""
    if len(words) < 2 or not is_name(words[-1]):
        return False
    try:
        find_run(runs_dir, words[-1])
    except GuardError:
        return True
    return False


def _count(checkpoints: list[Checkpoint], snapshot: Checkpoint | None) -> str:
    counted = plural(len(checkpoints), "checkpoint") if checkpoints else "no checkpoint"
    if snapshot is None:
        return counted
    return f"{counted} and a snapshot" if checkpoints else "a snapshot"
