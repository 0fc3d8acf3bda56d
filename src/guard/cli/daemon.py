"""guard daemon."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import TypeVar

import click

from guard.core.errors import UsageError

F = TypeVar("F", bound=Callable[..., None])

_OPTIONS = (
    click.option(
        "--cpu-jobs",
        type=click.IntRange(min=1),
        default=1,
        metavar="N",
        help="How many jobs that have no GPU run at once.  [default: 1]",
    ),
    click.option(
        "--share-with",
        multiple=True,
        metavar="PROGRAM",
        help="A card is free even with this program on it.",
    ),
    click.option(
        "--metrics",
        metavar="[HOST:]PORT",
        help="Serve Prometheus metrics, on 127.0.0.1 unless a host is given.",
    ),
)


def daemon_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def metrics_address(typed: str | None) -> tuple[str, int] | None:
    if typed is None:
        return None
    match = re.fullmatch(r"(?:\[([^\]]+)\]:|([^:\s]*):)?([0-9]{1,5})", typed.strip())
    if not match or int(match[3]) > 65535:
        raise UsageError(f"--metrics: {typed!r} is not a port, like 9477 or 0.0.0.0:9477")
    if not find_spec("prometheus_client"):
        raise UsageError("--metrics needs guard's prometheus extra: pip install prometheus-client")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


@click.command()
@daemon_options
def daemon(cpu_jobs: int, share_with: tuple[str, ...], metrics: str | None) -> None:
    """Start queued jobs as the machine has room for them.

    This runs in the foreground, and its end does not end its runs. To have it run at every boot,
    use guard service install.

    \b
    Example:
      guard daemon --metrics 9477
    """
    from guard.service.daemon import Options, serve  # which guard --help is spared

    serve(Options(cpu_jobs, share_with, metrics_address(metrics)))
