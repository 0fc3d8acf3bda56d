"""The full-screen display of `guard top`, which restores the terminal on exit and on Ctrl-Z."""

import os
import re
import select
import shutil
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click

_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"  # the alternate screen, with no cursor and no wrapping
_LEAVE = "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE = "\x1b[H", "\x1b[2K"
_QUIT_KEYS = b"qQ\x04"
_EXIT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_REFRESH_S = 1.0


def run_full_screen(draw: Callable[[int, int], list[str]]) -> None:
    """Call `draw(columns, rows)` each second and on each resize, until q is pressed."""
    with _signal_pipe() as signals:
        while True:
            with _alternate_screen():
                number = _refresh_until_interrupted(draw, signals)
            if number is None:
                return
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # which returns only after Ctrl-Z and fg
            signal.signal(number, handler)


def _refresh_until_interrupted(draw: Callable[[int, int], list[str]], signals: int) -> int | None:
    """Redraw until a signal ends or suspends the display, and return it. None for a quit key."""
    sources = [signals, 0] if os.isatty(0) else [signals]
    while True:
        columns, rows = os.get_terminal_size(1)
        columns, rows = (columns, rows) if columns and rows else shutil.get_terminal_size()
        lines = [*draw(columns, rows), *[""] * rows][:rows]
        _write(_HOME + "\r\n".join(_CLEAR_LINE + line for line in lines))
        ready = select.select(sources, [], [], _REFRESH_S)[0]
        if 0 in ready and any(key in _QUIT_KEYS for key in os.read(0, 1024) or _QUIT_KEYS):
            return None
        for number in os.read(signals, 64) if signals in ready else ():
            if number != signal.SIGWINCH:
                return number


@contextmanager
def _signal_pipe() -> Iterator[int]:
    """Yield a pipe on which signals arrive as their numbers."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing)
    numbers = (*_EXIT_SIGNALS, signal.SIGTSTP, signal.SIGWINCH)
    before = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield reading
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        os.close(reading)
        os.close(writing)


@contextmanager
def _alternate_screen() -> Iterator[None]:
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        if modes:
            tty.setcbreak(0, termios.TCSANOW)
        _write(_ENTER)
        yield
    finally:
        with suppress(OSError, termios.error):  # the terminal may have hung up
            _write(_LEAVE)
            if modes:
                termios.tcsetattr(0, termios.TCSAFLUSH, modes)


def _write(text: str) -> None:
    plain = re.sub(r"\x1b\[\d+m", "", text) if os.environ.get("NO_COLOR") else text
    click.echo(plain, nl=False, color=True)
