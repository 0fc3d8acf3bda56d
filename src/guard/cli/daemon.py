"""guard daemon and guard service."""

import re
from importlib.util import find_spec

import click

from guard.cli.common import Callback, say, warn
from guard.core.errors import UsageError
from guard.daemon import systemd
from guard.process.cgroup import lingers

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


def _daemon_options(command: Callback) -> Callback:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _metrics_address(typed: str | None) -> tuple[str, int] | None:
    """The host and port of --metrics. Raises UsageError if the prometheus extra is missing."""
    if typed is None:
        return None
    match = re.fullmatch(r"(?:\[([^\]]+)\]:|([^:\s]*):)?([0-9]{1,5})", typed.strip())
    if not match or int(match[3]) > 65535:
        raise UsageError(f"--metrics: {typed!r} is not a port, like 9477 or 0.0.0.0:9477")
    if not find_spec("prometheus_client"):
        raise UsageError("--metrics needs guard's prometheus extra: pip install prometheus-client")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


@click.command()
@_daemon_options
def daemon(cpu_jobs: int, share_with: tuple[str, ...], metrics: str | None) -> None:
    """Start queued jobs as the machine has room for them.

    This runs in the foreground, and its end does not end its runs. To have it run at every boot,
    use guard service install.

    \b
    Example:
      guard daemon --metrics 9477
    """
    # Imported here, so that guard --help does not load the daemon.
    from guard.daemon.main import DaemonOptions, serve

    serve(DaemonOptions(cpu_jobs, share_with, _metrics_address(metrics)))


@click.group()
def service() -> None:
    """Have systemd run the daemon."""


@service.command()
@_daemon_options
@click.option("--print", "only_print", is_flag=True, help="Print the unit, and change nothing.")
def install(
    cpu_jobs: int, share_with: tuple[str, ...], metrics: str | None, only_print: bool
) -> None:
    """Run the daemon as a user unit, now and at every boot.

    Run it again to change the daemon's options, or after upgrading guard. Runs carry on.

    \b
    Example:
      guard service install --metrics 9477
    """
    arguments = [f"--cpu-jobs={cpu_jobs}", *(f"--share-with={name}" for name in share_with)]
    if _metrics_address(metrics):
        arguments.append(f"--metrics={metrics}")
    if only_print:
        click.echo(systemd.unit_text(arguments), nl=False)
        return
    systemd.install(arguments)
    say(f"installed {systemd.unit_file()}, and the daemon is running.")
    if not lingers():
        warn(
            "the daemon and its jobs will stop when you log out, and not start at boot.",
            "To keep them running: loginctl enable-linger",
        )


@service.command()
def uninstall() -> None:
    """Stop the daemon and remove its unit. Runs carry on, and the queue is kept."""
    systemd.uninstall()
    say(f"removed {systemd.unit_file()}.")
