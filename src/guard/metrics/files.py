"""The files of a run folder that are about metrics, beside `RunFolder.metrics_file`."""

from pathlib import Path

from guard.runs.run import RunFolder


def logged_file(run: RunFolder, attempt: int) -> Path:
    """GUARD_METRICS_FILE: the script is its one writer."""
    return run.path / f"logged-{attempt}.jsonl"


def latest_file(run: RunFolder) -> Path:
    return run.path / "metrics.json"


def bookmarks_file(run: RunFolder) -> Path:
    return run.path / ".metrics-read.json"
