"""The results of the `guard store` commands as lines of text."""

from collections.abc import Iterator

from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import format_size
from guard.store.records import (
    Added,
    Checked,
    Commit,
    FileStatus,
    Freed,
    Restored,
    Sizes,
    StoredFile,
)

_MAX_FILES_PER_COMMIT = 8  # --json has them all


def added_lines(results: list[Added]) -> Iterator[str]:
    """What each file cost to store, and each tensor's error if it was sparsified."""
    for result in results:
        cost = f"+{format_size(result.written_bytes)}" if result.written_bytes else "already stored"
        yield f"{_describe_file(result.file)}, {cost}"
        for loss in result.losses:
            errors = f"error {loss.relative_error:8.3%}  largest {loss.max_error:<8.2g}"
            yield f"  {errors}  {loss.method:10}  {loss.name}"


def commit_lines(commits: list[Commit]) -> Iterator[str]:
    for commit in commits:
        facts = [commit.id[:12], commit.time[:16].replace("T", " ") + " UTC"]
        if commit.step is not None:
            facts.append(f"step {commit.step}")
        for name, value in commit.metrics.items():
            facts.append(f"{name}={value}" if isinstance(value, str) else f"{name}={value:g}")
        yield "  ".join([*facts, commit.message])
        for file in commit.files[:_MAX_FILES_PER_COMMIT]:
            yield f"  {_describe_file(file)}"
        if len(commit.files) > _MAX_FILES_PER_COMMIT:
            yield f"  and {plural(len(commit.files) - _MAX_FILES_PER_COMMIT, 'more file')}"


def status_lines(files: list[FileStatus]) -> Iterator[str]:
    for file in files:
        lossy = "  (stored lossy)" if file.stored.lossy_of else ""
        yield f"{file.state:8} {file.path}{lossy}"


def restored_lines(files: list[Restored]) -> Iterator[str]:
    for file in files:
        facts = [format_size(file.size_bytes)]
        if file.step is not None:
            facts.append(f"step {file.step}")
        if file.lossy:
            facts.append("lossy")
        if file.nan_weights:
            facts.append("NaN weights")
        path = shown(file.path)
        yield f"{'restored' if file.written else 'already there:'} {path}  {', '.join(facts)}"


def size_lines(sizes: Sizes) -> Iterator[str]:
    """The size after each stage of storing, and its share of the original size."""
    versions = plural(sizes.versions, "version")
    yield f"{'original':13}{format_size(sizes.original_bytes):>9}  {versions}"
    for stage, size_bytes in (
        ("deduplicated", sizes.deduplicated_bytes),
        ("sparsified", sizes.sparsified_bytes),
        ("compressed", sizes.compressed_bytes),
    ):
        share = f"  {size_bytes / sizes.original_bytes:.1%}" if sizes.original_bytes else ""
        yield f"{stage:13}{format_size(size_bytes):>9}{share}"


def fsck_lines(checked: Checked) -> Iterator[str]:
    for damage in checked.damage:
        yield damage.problem
        for sha256 in damage.versions:
            yield f"  affects version {sha256}"
        for user in damage.used_by:
            yield f"  affects {user}"
    summary = plural(len(checked.damage), "problem") if checked.damage else "all sound"
    yield f"checked {plural(checked.versions, 'version')}: {summary}"


def gc_line(freed: Freed) -> str:
    return f"deleted {plural(freed.versions, 'version')}; freed {format_size(freed.size_bytes)}"


def _describe_file(file: StoredFile) -> str:
    lossy = ", lossy" if file.lossy_of else ""
    return f"{file.sha256[:12]}  {file.path}  {format_size(file.size_bytes)}{lossy}"
