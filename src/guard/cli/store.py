"""guard store: versions of checkpoints."""

import os
import shutil
from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    print_lines,
    progress_bar,
    runs_dir_option,
    say,
)
from guard.core.errors import UsageError
from guard.runs.command_line import line_in
from guard.runs.pick import split_pick
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.store.api import Store
from guard.views import store as output

_path = click.Path(path_type=Path)
_threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Threads to use.  [default: one a core, up to 4]",
)


@click.group()
def store() -> None:
    """Keep versions of checkpoints, deduplicated and compressed.

    \b
    Example:
      guard store add out/ckpt.pt
      guard store commit -m "after warm-up" --step 500
      guard store checkout --step 500 --to warm.pt
    """
    # The store has threads of its own. BLAS's would only spin, from the moment numpy is imported.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


@store.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_path)
@click.option("--max", "smallest", is_flag=True, help="Take more time, for the smallest size.")
@click.option("--no-compress", is_flag=True, help="Deduplicate only.")
@click.option("--whole", is_flag=True, help="Treat files as plain bytes, not as tensors.")
@click.option(
    "--sparsify",
    type=float,
    metavar="FRACTION",
    help="LOSSY: keep only this fraction of each float tensor.",
)
@click.option(
    "--only", multiple=True, metavar="GLOB", help="Sparsify only tensors with such names."
)
@click.option(
    "--min-disk", metavar="SIZE", help="Leave this much of the disk free.  [default: 256M]"
)
@_threads_option
@json_option
@runs_dir_option
def add(
    paths: tuple[Path, ...],
    smallest: bool,
    no_compress: bool,
    whole: bool,
    sparsify: float | None,
    only: tuple[str, ...],
    min_disk: str | None,
    threads: int | None,
    as_json: bool,
    runs_dir: Path,
) -> None:
    """Store files or folders, for the next commit.

    \b
    Example:
      guard store add out/checkpoint-500
    """
    if smallest and no_compress:
        raise UsageError("--max cannot go with --no-compress")
    with progress_bar() as on_progress:
        added = Store(
            runs_dir, threads=threads, min_free_bytes=_min_free_bytes(min_disk, runs_dir)
        ).add(
            *paths,
            whole=whole,
            compression="max" if smallest else "none" if no_compress else "fast",
            sparsify=sparsify,
            only=only,
            on_progress=on_progress,
        )
    for one in added:
        if one.torn:
            say(f"{one.file.path} is stored as it is, but it is torn: {one.torn}")
    if as_json:
        print_json(added)
    else:
        print_lines(output.added_lines(added))
        methods = {loss.method for result in added for loss in result.losses}
        if methods - {"difference"}:
            advice = (
                "If the store has none, add one version without --sparsify first"
                if methods == {"spectrum"}
                else "To keep them exact, name the others with --only"
            )
            say(
                "tensors marked spectrum or mixed had no close earlier version, and lose far more. "
                + advice
            )


def _min_free_bytes(flag: str | None, runs_dir: Path) -> int:
    """The --min-disk setting in bytes. Writing past it would pause a live run on the same disk."""
    floor = Settings({} if flag is None else {"min-disk": flag}, Path.cwd()).min_disk
    if isinstance(floor, float):
        nearest = next(folder for folder in (runs_dir, *runs_dir.parents) if folder.exists())
        return round(floor * shutil.disk_usage(nearest).total)
    return floor or 0


@store.command()
@click.option("-m", "--message", required=True, help="What this version is.")
@click.option(
    "--step", type=click.IntRange(0), metavar="N", help="[default: the step in the files]"
)
@click.option("--metric", "metrics", multiple=True, metavar="NAME=NUMBER", help="May be repeated.")
@json_option
@runs_dir_option
def commit(
    message: str, step: int | None, metrics: tuple[str, ...], as_json: bool, runs_dir: Path
) -> None:
    """Keep for good what was added since the last commit.

    \b
    Example:
      guard store commit -m "after warm-up" --step 500 --metric loss=2.31
    """
    made = Store(runs_dir).commit(message, step=step, metrics=dict(map(_parse_metric, metrics)))
    if as_json:
        print_json(made)
    else:
        print_lines(output.commit_lines([made]))


def _parse_metric(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        if name.strip():
            return name.strip(), float(number)
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not a metric; write one like --metric loss=2.31")


@store.command()
@json_option
@runs_dir_option
def status(as_json: bool, runs_dir: Path) -> None:
    """Say which files are clean, changed, or added and not committed."""
    with progress_bar() as on_progress:
        files = Store(runs_dir).status(on_progress=on_progress)
    if as_json:
        print_json(files)
    elif files:
        print_lines(output.status_lines(files))
    else:
        say(f"nothing has been added; first: {line_in(runs_dir, 'store add', 'PATH')}")


@store.command()
@click.argument("path", required=False, type=_path)
@json_option
@runs_dir_option
def log(path: Path | None, as_json: bool, runs_dir: Path) -> None:
    """List the commits, or those of one file or folder, newest first."""
    commits = Store(runs_dir).log(path)
    if as_json:
        print_json(commits)
    elif commits:
        print_lines(output.commit_lines(commits))
    else:
        say(f"no commits; make one with: {line_in(runs_dir, 'store commit', '-m', 'MESSAGE')}")


@store.command()
@click.argument("reference", metavar="[REF]", required=False)
@click.option("--to", metavar="PATH", help="Where to write.  [default: where it came from]")
@click.option("--step", type=click.IntRange(0), metavar="N", help="The version with this step.")
@click.option("--force", is_flag=True, help="Overwrite files that are not in the store.")
@_threads_option
@json_option
@runs_dir_option
def checkout(
    reference: str | None,
    to: str | None,
    step: int | None,
    force: bool,
    threads: int | None,
    as_json: bool,
    runs_dir: Path,
) -> None:
    """Bring back a version, byte for byte.

    REF is a commit, a file's SHA-256 (or the start of either), a stored path, or a run: RUN
    and RUN@last mean its last good checkpoint, RUN@N that of a step or an epoch, and RUN@best
    the one that did best in validation.

    \b
    Example:
      guard store checkout train@4000 --to step4000.pt
    """
    best = _best_checkpoint(runs_dir, reference or "", step)
    if to and to.endswith("/"):
        Path(to).mkdir(parents=True, exist_ok=True)
    source = Store(runs_dir, threads=threads)
    with progress_bar() as on_progress:
        if best:
            files = source.restore(*best, to, force=force, on_progress=on_progress)
        else:
            files = source.checkout(
                reference, to=to, step=step, force=force, on_progress=on_progress
            )
    for doubt in {file.doubt for file in files if file.doubt}:
        say(f"this checkpoint may be incomplete, since {doubt}.")
    if as_json:
        print_json(files)
    else:
        print_lines(output.restored_lines(files))


def _best_checkpoint(
    runs_dir: Path, reference: str, step: int | None
) -> tuple[RunFolder, Checkpoint] | None:
    """The run and checkpoint of a RUN@best, or None. The store cannot tell: it knows no metrics."""
    if split_pick(reference)[1] != "best":
        return None
    if step is not None:
        raise UsageError(f"{reference} already picks a checkpoint, so leave out --step")
    from guard.launch.selection import select

    return select(runs_dir, reference, say)


@store.command()
@click.argument("path", required=False, type=_path)
@json_option
@runs_dir_option
def size(path: Path | None, as_json: bool, runs_dir: Path) -> None:
    """Show what the store saves, in all or on one file or folder."""
    sizes = Store(runs_dir).size(path)
    if as_json:
        print_json(sizes)
    else:
        print_lines(output.size_lines(sizes))


@store.command()
@_threads_option
@json_option
@runs_dir_option
@click.pass_context
def fsck(ctx: click.Context, threads: int | None, as_json: bool, runs_dir: Path) -> None:
    """Check every version against its SHA-256. Exits 1 if any is damaged."""
    with progress_bar() as on_progress:
        checked = Store(runs_dir, threads=threads).fsck(on_progress=on_progress)
    if as_json:
        print_json(checked)
    else:
        print_lines(output.fsck_lines(checked))
        if any(damage.versions for damage in checked.damage):
            say("adding a good copy of an affected file mends its version")
    if checked.damage:
        ctx.exit(1)


@store.command()
@json_option
@runs_dir_option
def gc(as_json: bool, runs_dir: Path) -> None:
    """Delete what no commit, added file or run needs, and compress plain copies."""
    with progress_bar() as on_progress:
        freed = Store(runs_dir).gc(on_progress=on_progress)
    if as_json:
        print_json(freed)
    else:
        click.echo(output.gc_line(freed))
