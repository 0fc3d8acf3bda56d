"""guard serve: the live page."""

import os
from pathlib import Path

import click

from guard.cli.common import require_plots, runs_dir_option, say, warn

USUAL_PORT = 8470
SERVING_MODULES = ("jinja2", "starlette", "uvicorn", "uplot")

allow_host_option = click.option(
    "--allow-host",
    "names",
    multiple=True,
    metavar="NAME",
    help="Another name by which a browser may ask for it, as through a proxy.",
)


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"0 takes any free one.  [default: {USUAL_PORT}, if it is free]",
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Where to listen; 0.0.0.0 for the whole network.  [default: 127.0.0.1]",
)
@allow_host_option
@click.option("--all-projects", is_flag=True, help="The runs of all your runs folders.")
@click.option("--new-token", is_flag=True, help="Replace the token, and so all older addresses.")
@runs_dir_option
def serve(
    port: int | None,
    host: str,
    names: tuple[str, ...],
    all_projects: bool,
    new_token: bool,
    runs_dir: Path,
) -> None:
    """Show the machine and its runs on a live page.

    It prints the page's address, which holds a secret token. The page only reads. Ctrl-C ends it.

    \b
    Examples:
      guard serve
      ssh -t -L 8470:localhost:8470 workstation guard serve --port 8470 --all-projects
    """
    require_plots("guard serve", *SERVING_MODULES)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts one for each core
    from guard.process import sd_notify
    from guard.web.catalog import Catalog
    from guard.web.server import PageServer, PortTakenError, is_public, listen
    from guard.web.token import page_address, saved_token

    try:
        listener = listen(host, USUAL_PORT if port is None else port)
    except PortTakenError:
        if port is not None:
            raise
        listener = listen(host, 0)
    token = saved_token(renew=new_token)
    catalog = Catalog(runs_dir, all_projects=all_projects)
    server = PageServer(catalog, listener, [host, *names])
    port = listener.getsockname()[1]
    click.echo(page_address(host, port, token))
    if is_public(listener):
        warn("the page and its token cross the network unencrypted; ssh -L is safer.")
    else:
        say(f"from another machine, first: ssh -L {port}:localhost:{port} {os.uname().nodename}")
    sd_notify.Notifier(sd_notify.own_variables()).ready(f"listening on port {port}")
    server.serve_until_signal()
