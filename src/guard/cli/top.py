"""guard top: the machine, its runs and the queue at a glance."""

import os
import shutil
import sys
from pathlib import Path

import click

from guard.cli.common import runs_dir_option
from guard.views.screen import show
from guard.views.text import emit
from guard.views.top import Observer
from guard.views.top_frame import frame


@click.command()
@runs_dir_option
def top(runs_dir: Path) -> None:
    """Watch the cards, the live runs and the queue.

    A full bar is a reading at its limit. Press q to quit. Into a pipe, it prints one frame.

    \b
    Example:
      guard top
    """
    observer = Observer(runs_dir)
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        show(lambda columns, rows: frame(observer.scene(), columns, rows))
    else:
        emit(frame(observer.scene(), shutil.get_terminal_size().columns, None))
