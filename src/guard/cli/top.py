"""guard top: the machine, its runs and the queue at a glance."""

import os
import shutil
import sys
from pathlib import Path

import click

from guard.cli.common import print_styled, runs_dir_option
from guard.views.screen import run_full_screen
from guard.views.top import TopSampler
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
    sampler = TopSampler(runs_dir)
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        run_full_screen(lambda columns, rows: frame(sampler.sample(), columns, rows))
    else:
        print_styled(frame(sampler.sample(), shutil.get_terminal_size().columns, None))
