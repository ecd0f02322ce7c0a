"""Serves the dashboard's files, which hold no data and so need no token."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from aiohttp import web

from gpuwarden_sinks.server.service import Service

_STATIC: Final = Path(__file__).with_name("static")
# Spelled out, because browsers refuse a module of the wrong type and systems disagree on them.
_CONTENT_TYPES: Final = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class DashboardRoutes(Service):
    name = "dashboard"

    def __init__(self) -> None:
        self._files = {
            path.relative_to(_STATIC).as_posix(): (path.read_bytes(), _CONTENT_TYPES[path.suffix])
            for path in _STATIC.rglob("*")
            if path.suffix in _CONTENT_TYPES
        }

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return [web.get("/", self._file), web.get("/static/{name:.+}", self._file)]

    async def _file(self, request: web.Request) -> web.Response:
        if (file := self._files.get(request.match_info.get("name", "index.html"))) is None:
            raise web.HTTPNotFound
        body, content_type = file
        headers = {**_HEADERS, "ETag": f'"{hashlib.blake2b(body, digest_size=8).hexdigest()}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=headers)
