"""Put the routes, the guard and the UI's files together as one HTTP server.

Invariant: what it serves without a token is the same on every cluster, but for its role.
"""

import ssl
from importlib.resources import files
from ipaddress import ip_address
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.web_keys import is_token
from tailrace_jobmanager.web import flink_api, openapi, own_api
from tailrace_jobmanager.web.calls import Call, Route
from tailrace_jobmanager.web.guard import bearer, guard
from tailrace_jobmanager.web.operations import Operations
from tailrace_jobmanager.web.strangers import ListeningSocket

if TYPE_CHECKING:
    from tailrace_jobmanager.server import JobManager

ROUTES = (*flink_api.ROUTES, *own_api.ROUTES)

_LARGEST_BODY_BYTES = 64 << 10
_CALLS_END_WITHIN_S = 0.5
_MEDIA = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


async def serve(
    owner: JobManager,
    config: Config,
    token: str,
    listening: ListeningSocket,
    tls: ssl.SSLContext | None,
) -> web.AppRunner:
    fixed = _fixed_pages()
    public = {*fixed, *(route.path for route in ROUTES if route.public)}
    names = None
    if ip_address(listening.getsockname()[0]).is_loopback:
        own = (options.REST_ADDRESS, options.REST_BIND_ADDRESS, options.JOBMANAGER_BIND_HOST)
        names = {(config[option] or "").lower() for option in own} | {"localhost"}
    app = web.Application(
        middlewares=[guard(token, public, names, listening)], client_max_size=_LARGEST_BODY_BYTES
    )
    for path, page in fixed.items():
        app.router.add_get(path, page)
    operations = Operations()

    def handler_of(route: Route) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            has_token = is_token(token, bearer(request))
            reply = await route.handler(Call(request, owner, config, operations, has_token))
            if isinstance(reply, str):
                return web.Response(text=reply)
            return web.json_response(body=msgspec.json.encode(reply), status=route.status)

        return handle

    # Flink answers each path under /v1 too.
    for prefix, routes in (("", ROUTES), ("/v1", flink_api.ROUTES)):
        app.add_routes(web.route(r.method, prefix + r.path, handler_of(r)) for r in routes)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=_CALLS_END_WITHIN_S, auto_decompress=False
    )
    await runner.setup()
    await web.SockSite(runner, listening, ssl_context=tls).start()
    return runner


def _fixed_pages() -> dict[str, Handler]:
    def page(body: bytes, media: str) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            return web.Response(body=body, content_type=media, charset="utf-8")

        return handle

    pages = {
        f"/static/{file.name}": page(file.read_bytes(), media)
        for file in (files("tailrace_jobmanager.web") / "static").iterdir()
        if (media := _MEDIA.get(file.name.rpartition(".")[2]))
    }
    pages["/"] = pages.pop("/static/index.html")
    pages["/openapi.json"] = page(msgspec.json.encode(openapi.describe(ROUTES)), "application/json")
    return pages
