"""guard service."""

import click

from guard.cli.common import say
from guard.cli.daemon import daemon_options, metrics_address
from guard.service import installing


@click.group()
def service() -> None:
    """Have systemd run the daemon."""


@service.command()
@daemon_options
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
    if metrics_address(metrics):
        arguments.append(f"--metrics={metrics}")
    if only_print:
        click.echo(installing.unit_text(arguments), nl=False)
        return
    installing.install(arguments)
    say(f"installed {installing.unit_file()}, and the daemon is running.")
    if not installing.lingers():
        say(
            "warning: the daemon and its jobs will stop when you log out, and not start at boot.",
            "To keep them running: loginctl enable-linger",
        )


@service.command()
def uninstall() -> None:
    """Stop the daemon and remove its unit. Runs carry on, and the queue is kept."""
    installing.uninstall()
    say(f"removed {installing.unit_file()}.")
