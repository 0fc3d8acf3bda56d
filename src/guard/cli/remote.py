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
    sweep_option,
    warn,
)
from guard.core.errors import GuardError, UsageError
from guard.core.text import first_few, plural
from guard.core.units import format_size
from guard.launch.fetch import checkpoint_to_pull, take_over_run
from guard.remotes.history import DivergedError
from guard.remotes.pull import PullResult, all_checkpoints, pull_run
from guard.remotes.push import PushResult, push_run
from guard.remotes.remote import Remote
from guard.runs.addresses import is_name
from guard.runs.lookup import find_run
from guard.runs.pick import split_pick
from guard.runs.results import MAX_FILE_BYTES, MAX_FILES, MAX_TOTAL_BYTES
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.runs.sweeps import selected_runs
from guard.supervisor.recovery import read_with_all_saves


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN]... [REMOTE]")
@sweep_option
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Send every checkpoint that is on disk, and a snapshot or result that holds a secret.",
)
@click.option("--force", is_flag=True, help="Replace a copy there that has other work.")
@json_option
@runs_dir_option
def push(
    words: tuple[str, ...],
    sweep: str | None,
    everything: bool,
    force: bool,
    as_json: bool,
    runs_dir: Path,
) -> None:
    """Copy runs and their checkpoints to a remote.

    It sends the record, the snapshot, the resume point, recent weights, all that the store holds
    for the run, and the files of up to 4 MiB in its output folder, less what the remote has. REMOTE
    is a name under [remotes] in guard.toml, a folder,
    s3://BUCKET/FOLDER, sftp://USER@HOST/FOLDER or wandb://ENTITY/PROJECT.

    \b
    Examples:
      guard push baseline s3://my-bucket/runs
      guard push --sweep lr-search /mnt/nas/runs
    """
    references, remote = _parse_runs_and_remote(words, runs_dir, only_remote=sweep is not None)
    runs = selected_runs(runs_dir, references, sweep) or [find_run(runs_dir, None)]
    results, problems, unstarted = [], [], 0
    with remote:
        for run in runs:
            manifest = read_with_all_saves(run)  # a run whose supervisor died is pushed as lost
            if sweep is not None and not manifest.attempts:
                unstarted += 1
                continue
            try:
                with progress_bar() as on_progress:
                    pushed = push_run(
                        run, remote, everything=everything, force=force, on_progress=on_progress
                    )
            except DivergedError as error:  # which says nothing of the other runs
                problems.append(str(error))
                continue
            results.append(pushed)
            problems += pushed.problems
            _say_pushed(pushed, remote)
    if unstarted:
        say(f"left out {plural(unstarted, 'run')} that had not started.")
    if as_json:
        print_json(results)
    if problems:
        raise GuardError("\n".join(problems))


def _say_pushed(pushed: PushResult, remote: Remote) -> None:
    if not pushed.changed:
        say(f"{remote.name} already has {pushed.run_id}.")
        return
    sent = f"{format_size(pushed.sent_bytes)} sent; it has {_count(pushed)}"
    lines = [f"pushed {pushed.run_id} to {remote.name}: {sent}."]
    if pushed.redacted:
        lines.append(f"Sent with secrets redacted: {first_few(pushed.redacted)}.")
    if pushed.over_limits:
        each, total = map(format_size, (MAX_FILE_BYTES, MAX_TOTAL_BYTES))
        limits = f"{each} each, or {MAX_FILES} files and {total} in all"
        lines.append(f"Not sent, being over {limits}: {first_few(pushed.over_limits)}.")
    say(*lines)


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
    received = f"{format_size(pulled.received_bytes)}, with {_count(pulled)}"
    done = f"pulled {pulled.run_id} from {remote.name}: {received}."
    say(done if pulled.changed else f"{remote.name} has nothing new of {pulled.run_id}.")
    if pulled.differing:
        warn(f"left as they are here, unlike the remote's: {first_few(pulled.differing)}")
    if take_over:
        take_over_run(RunFolder(Path(pulled.path)), say, at_once=True)
    if as_json:
        print_json(pulled)
    if pick is not None and not (pulled.checkpoints or pulled.snapshot):
        raise GuardError(f"{remote.name} has no checkpoint {pulled.run_id}@{pick}")


def _parse_runs_and_remote(
    words: tuple[str, ...], runs_dir: Path, *, only_remote: bool = False
) -> tuple[list[str], Remote]:
    """The last word is the remote, unless it can only be a run and there is a default."""
    settings, references = Settings({"runs-dir": str(runs_dir)}, Path.cwd()), list(words)
    if words and (only_remote or _is_remote(words[-1], settings)):
        name = references.pop()
    elif settings.default_remote and not _ends_with_unknown_name(words, runs_dir):
        name = settings.default_remote
    elif len(words) > 1:
        name = references.pop()  # remote_address refuses it, and lists the known remotes
    else:
        raise UsageError('name a remote, or set one in guard.toml: remote = "s3://BUCKET/FOLDER"')
    if any("://" in reference for reference in references):
        raise UsageError("the remote goes last, after the runs")
    return references, Remote(settings.remote_address(name), name)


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


def _count(moved: PushResult | PullResult) -> str:
    parts = [plural(len(moved.checkpoints), "checkpoint")] if moved.checkpoints else []
    parts += ["a snapshot"] if moved.snapshot else []
    counted = " and ".join(parts) or "no checkpoint"
    return (
        f"{counted}, and {plural(len(moved.results), 'result file')}" if moved.results else counted
    )
