"""The live page's routes. Each takes only GET and HEAD."""

import asyncio
from collections.abc import Callable
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from guard.core.errors import GuardError
from guard.web.address import Address
from guard.web.catalog import UnknownRunError
from guard.web.pages import Pages
from guard.web.render import STATIC_DIR

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # the address has the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_PAGES_AT_ONCE = 4
_HTML, _JSON = "text/html", "application/json"


def create_app(pages: Pages) -> Starlette:
    # A page never waits behind charts, whose histories may take seconds to read.
    turns = {_HTML: asyncio.Semaphore(_PAGES_AT_ONCE), _JSON: asyncio.Semaphore(1)}

    def route(path: str, answer: Callable[..., str | bytes], media_type: str) -> Route:
        def respond(request: Request) -> Response:
            address = Address(request.scope["path"], request.query_params.multi_items())
            try:
                return _response(request, answer(address, **request.path_params), media_type)
            except (GuardError, OSError) as error:
                status = 404 if isinstance(error, UnknownRunError) else 422
                return Response(pages.problem(address, str(error)), status, _HEADERS, _HTML)

        async def endpoint(request: Request) -> Response:
            async with turns[media_type]:
                if await request.is_disconnected():  # as after each of several quick zooms
                    return Response(None, 204)
                return await run_in_threadpool(respond, request)

        return Route(path, endpoint)

    routes = [
        route("/", pages.overview, _HTML),
        route("/charts", pages.overview_charts, _JSON),
        route("/runs/{key}", pages.run, _HTML),
        route("/runs/{key}/charts", pages.run_charts, _JSON),
        *map(_static_route, _static_files()),
    ]
    return Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=2)])


def _static_files() -> list[Path]:
    """guard's own, and uPlot's. Importing its package would load IPython."""
    spec = find_spec("uplot")
    assert spec and spec.origin
    uplot = Path(spec.origin).with_name("static")
    return [*STATIC_DIR.iterdir(), uplot / "uPlot.iife.js", uplot / "uPlot.min.css"]


def _static_route(file: Path) -> Route:
    data, media_type = file.read_bytes(), "text/css" if file.suffix == ".css" else "text/javascript"
    return Route(f"/static/{file.name}", lambda request: _response(request, data, media_type))


def _response(request: Request, body: str | bytes, media_type: str) -> Response:
    """With no body, if the browser has this one already."""
    data = body.encode() if isinstance(body, str) else body
    headers = _HEADERS | {"ETag": f'"{blake2b(data, digest_size=12).hexdigest()}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(data, 200, headers, media_type)
