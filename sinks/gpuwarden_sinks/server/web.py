"""What the routes of every service share."""

import math
from typing import TypeVar

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError

T = TypeVar("T")


def json_response(value: object, status: int = 200) -> web.Response:
    """Respond with Structs, dataclasses or plain values as JSON."""
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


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
