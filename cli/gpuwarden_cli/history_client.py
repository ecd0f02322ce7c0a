"""How commands reach history: through the server if one answers, or else in the file."""

import http.client
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from gpuwarden_cli.client import Client, ServerAway
from gpuwarden_cli.settings import Settings
from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_sinks.history.questions import HOURS_MAX, ROWS_HEADER, ExportQuestion, Question

if TYPE_CHECKING:
    from gpuwarden_sinks.history.database import Connection

T = TypeVar("T")


class HistoryClient:
    """A server named with `server` must answer. DuckDB is loaded only where none does."""

    def __init__(self, settings: Settings, server: str | None) -> None:
        self._settings = settings
        self._client = Client(settings, server)
        self._server_only = server is not None

    def ask(self, question: Question, answer: type[T]) -> T:
        _check(question)
        try:
            return self._client.get(question.path, answer, **msgspec.structs.asdict(question))
        except ServerAway as away:
            from gpuwarden_sinks import store
            from gpuwarden_sinks.history.queries import prepare

            path = self._settings.state_path / store.FILE_NAME
            with self._file(away) as db, closing(store.Store(path if path.exists() else None)) as s:
                return msgspec.convert(prepare(question, s, _now_ms())(db), answer)

    def export(self, question: ExportQuestion, target: Path) -> int:
        """Write the file, and return its number of rows."""
        _check(question)
        query = msgspec.structs.asdict(question)
        try:
            response = self._client.download(question.path, **query)
        except ServerAway as away:
            from gpuwarden_sinks.history.export import export
            from gpuwarden_sinks.history.scope import Scope

            with self._file(away) as db:
                return export(Scope.of(db, question, _now_ms()), question, target)
        with response, target.open("wb") as file:
            try:
                shutil.copyfileobj(response, file)
                whole = not response.length
            except (ConnectionError, http.client.HTTPException):
                whole = False
        if not whole:
            raise UserError(f"{self._client.url} broke off the export. Try again.")
        return int(response.headers.get(ROWS_HEADER, 0))

    @contextmanager
    def _file(self, away: ServerAway) -> Iterator["Connection"]:
        from gpuwarden_sinks.history import database

        path = self._settings.state_path / database.FILE_NAME
        if self._server_only or (self._client.chosen and not path.exists()):
            raise away from None
        try:
            db = database.open_to_read(path, self._settings.history)
        except database.HistoryLocked:
            raise UserError(
                f"A server has {path} open, but none answers at {self._client.url}. "
                "Name it with --server, or set http.url."
            ) from None
        with closing(db), database.explained(path):
            yield db


def hours_of(value: float, flag: str) -> float:
    """Return the hours that `--hours` or `--days` gives."""
    unit = 24 if flag == "--days" else 1
    if not 0 < value * unit <= HOURS_MAX:
        raise UserError(f"Give {flag} as a number above 0 and at most {HOURS_MAX // unit:,}.")
    return value * unit


def until_ms(text: str | None) -> int | None:
    """Return the time that `--until` gives. Without a zone it is UTC."""
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or not 1970 < moment.year < 2200:
        raise UserError(f"--until {text} is not a date. Write 2026-03-01 or 2026-03-01T12:00.")
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def _check(question: Question) -> None:
    try:
        msgspec.json.decode(msgspec.json.encode(question), type=type(question))
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error).replace("`$.", "`--")
        raise UserError(f"Cannot use that option: {cause}. See --help.") from None


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
