"""`guard serve`: listening, until a signal ends it."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ipaddress import ip_address

import uvicorn

from guard.core.errors import GuardError
from guard.web.access import AccessCheck
from guard.web.app import create_app
from guard.web.catalog import Catalog
from guard.web.pages import Pages


class PortTakenError(GuardError):
    """Another program listens there."""


def listen(host: str, port: int) -> socket.socket:
    """Raises GuardError."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except UnicodeError:
        raise GuardError(f"--host: {host!r} is no name or address") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError(f"port {port} is taken; for any free one, give --port 0") from None
        why = (
            error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        )
        raise GuardError(f"cannot listen on {host}, port {port}: {why}") from None


def is_public(listener: socket.socket) -> bool:
    return not ip_address(listener.getsockname()[0]).is_loopback


class PageServer(uvicorn.Server):
    """It has nothing to finish, so it need not wake ten times a second to look for a signal."""

    def __init__(self, catalog: Catalog, listener: socket.socket, names: Sequence[str]) -> None:
        self._listener = listener
        if is_public(listener):
            names = [*names, own := os.uname().nodename, f"{own}.local"]
        app = AccessCheck(create_app(Pages(catalog)), names, is_public(listener))
        # No access log, since each address has the token.
        quiet = {"log_level": "error", "access_log": False, "server_header": False}
        super().__init__(uvicorn.Config(app, ws="none", lifespan="off", **quiet))  # type: ignore[arg-type]

    def serve_until_signal(self) -> None:
        self.run([self._listener])

    async def main_loop(self) -> None:
        await asyncio.Event().wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))  # a thread may be stuck in a driver
        yield
