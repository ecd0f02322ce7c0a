"""What the routes of every service share."""

import asyncio
import math
from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20


def json_response(value: object, status: int = 200) -> web.Response:
    """Respond with Structs, dataclasses or plain values as JSON."""
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


async def send_file(
    request: web.Request, path: Path, headers: dict[str, str] | None = None
) -> web.StreamResponse:
    """Send a download. Unlike with aiohttp's FileResponse, the file may then be deleted."""
    response = web.StreamResponse(headers=headers)
    response.headers["Content-Disposition"] = f'attachment; filename="{path.name}"'
    response.content_type = "text/csv" if path.suffix == ".csv" else "application/octet-stream"
    response.content_length = path.stat().st_size
    await response.prepare(request)
    with path.open("rb") as file:
        while request.method != "HEAD" and (
            chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES)
        ):
            await response.write(chunk)
    await response.write_eof()
    return response


async def json_body(request: web.Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"Cannot read the request: {error}.") from None


def number(request: web.Request, name: str, default: float, *, most: float) -> float:
    """Return a positive query parameter. The daemon answers a UserError with status 400."""
    try:
        value = float(request.query.get(name, default))
    except ValueError:
        value = math.nan
    if not 0 < value <= most:
        raise UserError(f"Give {name} as a number above 0 and at most {most:,.10g}.")
    return value


def offset(request: web.Request) -> int:
    """Return how many items of a list the caller wants to skip."""
    text = request.query.get("offset", "0")
    if not (text.isdecimal() and len(text) < 10):
        raise UserError("Give offset as a whole number from 0 to 999,999,999.")
    return int(text)
