"""What the `guard store` commands print for people."""

import os

import click

from guard.cli.common import say
from guard.core.text import plural, printable
from guard.core.units import format_size
from guard.store.records import Added, Checked, Commit, FileStatus, Restored, Sizes, StoredFile

_FILES_SHOWN = 8  # of a commit; --json has them all


def added(results: list[Added]) -> None:
    for result in results:
        cost = f"+{format_size(result.written_bytes)}" if result.written_bytes else "already stored"
        _line(f"{_file(result.file)}, {cost}")
        for loss in result.losses:
            errors = f"error {loss.relative_error:8.3%}  largest {loss.max_error:<8.2g}"
            _line(f"  {errors}  {loss.method:10}  {loss.name}")
    if any(loss.method != "difference" for result in results for loss in result.losses):
        say(
            "tensors marked spectrum or mixed had no close earlier version, and lose far more. "
            "Add one version without --sparsify first"
        )


def commits(history: list[Commit]) -> None:
    if not history:
        say("no commits; make one with guard store add, then guard store commit")
    for commit in history:
        facts = [commit.id[:12], commit.time[:16].replace("T", " ") + " UTC"]
        facts += [] if commit.step is None else [f"step {commit.step}"]
        facts += [
            f"{k}={v if isinstance(v, str) else format(v, 'g')}" for k, v in commit.metrics.items()
        ]
        _line("  ".join([*facts, commit.message]))
        for file in commit.files[:_FILES_SHOWN]:
            _line(f"  {_file(file)}")
        if len(commit.files) > _FILES_SHOWN:
            _line(f"  and {plural(len(commit.files) - _FILES_SHOWN, 'more file')}")


def statuses(files: list[FileStatus]) -> None:
    if not files:
        say("nothing has been added; start with guard store add PATH")
    for file in files:
        _line(f"{file.state:8} {file.path}" + "  (stored lossy)" * bool(file.stored.lossy_of))


def restored(files: list[Restored]) -> None:
    for file in files:
        facts = [format_size(file.size_bytes)]
        facts += [] if file.step is None else [f"step {file.step}"]
        facts += ["lossy"] * file.lossy
        path = file.path.removeprefix(f"{os.getcwd()}/")
        _line(f"{'restored' if file.written else 'already there:'} {path}  {', '.join(facts)}")


def sizes(found: Sizes) -> None:
    versions = plural(found.versions, "version")
    _line(f"{'original':13}{format_size(found.original_bytes):>9}  {versions}")
    for stage, size_bytes in (
        ("deduplicated", found.deduplicated_bytes),
        ("sparsified", found.sparsified_bytes),
        ("compressed", found.compressed_bytes),
    ):
        share = f"  {size_bytes / found.original_bytes:.1%}" if found.original_bytes else ""
        _line(f"{stage:13}{format_size(size_bytes):>9}{share}")


def checked(found: Checked) -> None:
    for damage in found.damage:
        _line(damage.problem)
        for sha256 in damage.versions:
            _line(f"  affects version {sha256}")
        for user in damage.used_by:
            _line(f"  affects {user}")
    verdict = plural(len(found.damage), "problem") if found.damage else "all sound"
    _line(f"checked {plural(found.versions, 'version')}: {verdict}")
    if any(damage.versions for damage in found.damage):
        say("adding a good copy of an affected file mends its version")


def _file(file: StoredFile) -> str:
    return f"{file.sha256[:12]}  {file.path}  {format_size(file.size_bytes)}" + ", lossy" * bool(
        file.lossy_of
    )


def _line(text: str) -> None:
    click.echo(printable(text))
