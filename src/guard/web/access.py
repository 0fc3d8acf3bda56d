"""Who may ask: anyone on a workstation can reach its loopback, and so can any site in a browser."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from guard.web.token import is_saved_token


class AccessCheck:
    """Refuses a request that lacks the token, or whose `Host` is not this machine.

    A site can point its own name at 127.0.0.1, but its requests then carry that name. There is no
    cookie, since a browser would send it to every other user's server on the same machine.
    """

    def __init__(self, app: ASGIApp, names: Iterable[str], is_public: bool) -> None:
        self._app, self._is_public = app, is_public
        self._names = {"localhost", *map(str.lower, names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = HTTPConnection(scope), self._app
        if not self._is_own(request.headers.get("host", "")):
            app = PlainTextResponse(
                "guard serve does not go by this name; see --allow-host.\n", 403
            )
        elif not is_saved_token(request.query_params.get("token", "")):
            app = PlainTextResponse("Open the whole address that guard serve printed.\n", 403)
        await app(scope, receive, send)

    def _is_own(self, host: str) -> bool:
        """On any port, which `ssh -L` may change."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ip_address(name).is_loopback or self._is_public
        return False
