"""guard daemon and guard service."""

import re
from importlib.util import find_spec

import click

from guard.cli.common import Callback, require_plots, say, warn
from guard.cli.serve import SERVING_MODULES, USUAL_PORT, allow_host_option
from guard.core.errors import UsageError
from guard.daemon import systemd
from guard.process.cgroup import lingers
from guard.web.token import page_address, saved_token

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
    address = _host_and_port("--metrics", typed, 9477)
    if not find_spec("prometheus_client"):
        raise UsageError("--metrics needs guard's prometheus extra: pip install prometheus-client")
    return address


def _host_and_port(flag: str, typed: str, example: int) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]:|([^:\s]*):)?([0-9]{1,5})", typed.strip())
    if not match or int(match[3]) > 65535:
        raise UsageError(f"{flag}: {typed!r} is not a port, like {example} or 0.0.0.0:{example}")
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
    """Have systemd run the daemon, and the live page."""


@service.command()
@_daemon_options
@click.option(
    "--serve",
    "page",
    metavar="[HOST:]PORT",
    help="Also keep guard serve --all-projects running, on 127.0.0.1 unless a host is given.",
)
@allow_host_option
@click.option("--print", "only_print", is_flag=True, help="Print the units, and change nothing.")
def install(
    cpu_jobs: int,
    share_with: tuple[str, ...],
    metrics: str | None,
    page: str | None,
    names: tuple[str, ...],
    only_print: bool,
) -> None:
    """Run the daemon as a user unit, now and at every boot.

    Run it again to change the options, or after upgrading guard. Runs carry on.

    \b
    Example:
      guard service install --serve 8470 --metrics 9477
    """
    arguments = [f"--cpu-jobs={cpu_jobs}", *(f"--share-with={name}" for name in share_with)]
    if _metrics_address(metrics):
        arguments.append(f"--metrics={metrics}")
    units = {systemd.DAEMON: arguments}
    if address := _page_address(page, names):
        place = f"--host={address[0]}", f"--port={address[1]}"
        units[systemd.LIVE_PAGE] = ["--all-projects", *place, *(f"--allow-host={n}" for n in names)]
    if only_print:
        click.echo("\n".join(systemd.unit_text(*unit) for unit in units.items()), nl=False)
        return
    for unit, words in units.items():
        systemd.install(unit, words)
        say(f"installed {systemd.unit_file(unit)}, and the {unit.subject} is running.")
    if address:
        click.echo(page_address(*address, saved_token()))
    else:
        _uninstall_live_page()
    if not lingers():
        warn(
            "the daemon and its jobs will stop when you log out, and not start at boot.",
            "To keep them running: loginctl enable-linger",
        )


def _page_address(typed: str | None, names: tuple[str, ...]) -> tuple[str, int] | None:
    if typed is None:
        if names:
            raise UsageError("--allow-host needs --serve")
        return None
    host, port = _host_and_port("--serve", typed, USUAL_PORT)
    if port == 0:
        raise UsageError(f"--serve needs a port that stays the same, like {USUAL_PORT}")
    require_plots("--serve", *SERVING_MODULES)
    return host, port


@service.command()
def uninstall() -> None:
    """Stop the daemon and the live page, and remove their units.

    Runs carry on, and the queue is kept.
    """
    _uninstall_live_page()
    systemd.uninstall(systemd.DAEMON)
    say(f"removed {systemd.unit_file(systemd.DAEMON)}.")


def _uninstall_live_page() -> None:
    if systemd.is_installed(systemd.LIVE_PAGE):
        systemd.uninstall(systemd.LIVE_PAGE)
        say(f"removed {systemd.unit_file(systemd.LIVE_PAGE)}.")
