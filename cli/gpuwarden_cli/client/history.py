"""Reads history through the server if one answers, or else from the file."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec.structs import asdict

from gpuwarden_cli.client.server import Client, ServerUnreachable
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.output.fleet import print_caveats
from gpuwarden_cli.output.terminal import say
from gpuwarden_common.clock import now_ms
from gpuwarden_common.errors import UserError
from gpuwarden_common.times import parse_moment
from gpuwarden_sinks.api.models import ServerState
from gpuwarden_sinks.history.requests import HOURS_MAX, ROWS_HEADER, FileRequest, HistoryRequest

if TYPE_CHECKING:
    from gpuwarden_sinks.history.database import Connection
    from gpuwarden_sinks.server.store import Store

T = TypeVar("T")


class HistoryClient:
    """A server named with `server` must answer. DuckDB is loaded only where none does."""

    def __init__(self, settings: Settings, server: str | None) -> None:
        self._settings = settings
        self._server = server
        self._answered_by: Client | None = None

    def query(self, request: HistoryRequest, model: type[T]) -> T:
        def from_server(client: Client) -> T:
            result = client.get(request.path, model, **asdict(request))
            self._answered_by = client
            return result

        async def from_file(db: "Connection", store: "Store", old_days: range) -> T:
            from gpuwarden_sinks.history.queries import prepare

            query = await prepare(request, store, now_ms(), old_days)
            return msgspec.convert(query(db), model)

        return self._from_server_or_file(request, from_server, from_file)

    def print_caveats(self) -> None:
        """A demo left running answers in place of the file, so say when figures are simulated."""
        if self._answered_by is not None:
            with suppress(UserError):
                print_caveats(self._answered_by.get("/api/v1/server", ServerState))

    def export(self, request: FileRequest, target: Path) -> int:
        """Write the file, and return its number of rows."""

        def from_server(client: Client) -> int:
            headers = client.download(request.path, target, **asdict(request))
            return int(headers.get(ROWS_HEADER, 0))

        async def from_file(db: "Connection", store: "Store", old_days: range) -> int:
            from gpuwarden_sinks.history.queries import prepare_file

            return (await prepare_file(request, store, now_ms(), old_days, target))(db)

        return self._from_server_or_file(request, from_server, from_file)

    def print_csv(self, request: FileRequest) -> None:
        """Write the file to standard output. A terminal gets control characters spelled out."""
        with tempfile.TemporaryDirectory() as folder:
            self.export(request, path := Path(folder) / "export")
            with path.open("rb") as file:
                if sys.stdout.isatty():
                    for line in file:
                        say(line.decode().removesuffix("\n"))
                else:
                    shutil.copyfileobj(file, sys.stdout.buffer)

    def _from_server_or_file(
        self,
        request: HistoryRequest,
        from_server: Callable[[Client], T],
        from_file: Callable[["Connection", "Store", range], Coroutine[None, None, T]],
    ) -> T:
        _check(request)
        client = Client(self._settings, self._server)
        try:
            return from_server(client)
        except ServerUnreachable:
            import asyncio

            from gpuwarden_sinks.history import daily, database
            from gpuwarden_sinks.server.store import FILE_NAME, Store

            path = self._settings.state_path / database.FILE_NAME
            if self._server is not None or (self._settings.http.url and not path.exists()):
                raise
        try:
            db = database.open_to_read(path, self._settings.history)
        except database.HistoryLocked:
            raise UserError(
                f"A server has {path} open, but none answers at {client.url}. "
                "Name it with --server, or set http.url."
            ) from None
        stored = self._settings.state_path / FILE_NAME
        with (
            closing(db),
            database.explained(path),
            closing(Store(stored if stored.exists() else None)) as store,
        ):
            return asyncio.run(from_file(db, store, daily.old_days(db)))


def hours_of(value: float, flag: str) -> float:
    """Return the hours that `--hours` or `--days` gives."""
    unit = 24 if flag == "--days" else 1
    if not 0 < value * unit <= HOURS_MAX:
        raise UserError(f"Give {flag} as a number above 0 and at most {HOURS_MAX // unit:,}.")
    return value * unit


def until_ms(text: str | None) -> int | None:
    return None if text is None else parse_moment("--until", text, now_ms())


def _check(request: HistoryRequest) -> None:
    try:
        msgspec.json.decode(msgspec.json.encode(request), type=type(request))
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error).replace("`$.", "`--")
        raise UserError(f"Cannot use that option: {cause}. See --help.") from None
