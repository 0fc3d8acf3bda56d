"""A progress bar on stderr, for work that turns out to take long."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from guard.core.progress import OnProgress
from guard.core.text import printable

_TIMEOUT_S = 0.7  # quicker work shows nothing, and never pays for importing rich


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Yield a function to report to. The bar shows only on a terminal, and leaves no trace."""
    first_report: float | None = None
    draw: OnProgress | None = None

    def report(label: str, done_bytes: int, total_bytes: int) -> None:
        nonlocal first_report, draw
        first_report = first_report or time.monotonic()
        if draw is None and time.monotonic() - first_report > _TIMEOUT_S and sys.stderr.isatty():
            draw = stack.enter_context(_bar())
        if draw:
            draw(label, done_bytes, total_bytes)

    with ExitStack() as stack:
        yield report


@contextmanager
def _bar() -> Iterator[OnProgress]:
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("")
        yield lambda label, done, total: bar.update(
            task, description=printable(label), completed=done, total=total
        )
