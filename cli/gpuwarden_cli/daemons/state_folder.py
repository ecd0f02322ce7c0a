"""The server's care of `state_dir`: it reports damaged files, and answers `gpuwarden backup`."""

import asyncio
import shutil
import sqlite3
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons import backups
from gpuwarden_cli.daemons.access import AccessDenied
from gpuwarden_cli.daemons.tokens import server_token
from gpuwarden_common.damage import MARK
from gpuwarden_common.errors import UserError
from gpuwarden_sinks.history import database
from gpuwarden_sinks.history.routes import SCRATCH_PREFIX
from gpuwarden_sinks.history.service import HistoryService
from gpuwarden_sinks.server import store
from gpuwarden_sinks.server.caller import current_caller
from gpuwarden_sinks.server.service import Service
from gpuwarden_sinks.server.web import json_response, send_file

_TOKEN_CHECK_SECONDS: Final = 10


class StateFolder(Service):
    name = "state-folder"

    def __init__(
        self,
        settings: Settings,
        history: HistoryService,
        registry: CollectorRegistry,
        save_checkpoint: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._save_checkpoint = save_checkpoint
        self._settings = settings
        self._path = settings.state_path
        self._history = history
        self._backing_up = asyncio.Lock()
        Gauge(
            "gpuwarden_damaged_files",
            "Files that were set aside as damaged, and are still in `state_dir`.",
            registry=registry,
        ).set_function(lambda: len(list(self._path.glob(f"*{MARK}*[0-9]"))))

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return [web.get(backups.ROUTE, self._backup, allow_head=False)]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TOKEN_CHECK_SECONDS)
            server_token(self._settings)

    async def _backup(self, request: web.Request) -> web.StreamResponse:
        if not current_caller.get().may_write:
            raise AccessDenied(403, "A backup holds the server's token, so it needs that token.")
        if self._backing_up.locked():
            return json_response({"error": "Another backup is running. Wait for it."}, status=409)
        async with self._backing_up:
            try:
                scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self._path))
                try:
                    return await send_file(request, await self._pack(scratch))
                finally:
                    await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
            except (OSError, sqlite3.Error, UserError) as error:
                cause = f"Cannot make the backup, which needs free space in state_dir: {error}"
                return json_response({"error": cause}, status=503)

    async def _pack(self, scratch: Path) -> Path:
        """History goes last, so that it has all the usage that the checkpoint has let go of."""
        if self._save_checkpoint is not None:
            await self._save_checkpoint()
        await asyncio.to_thread(self._copy_all_but_history, scratch)
        await self._history.copy_to(scratch / database.FILE_NAME)
        copies, archive = backups.files_in(scratch), scratch / "backup.tar"
        await asyncio.to_thread(backups.pack, copies, archive)
        return archive

    def _copy_all_but_history(self, scratch: Path) -> None:
        # Opening a database as a plain file would release this process's locks on it.
        for path in backups.files_in(self._path):
            if path.name == store.FILE_NAME:
                with closing(sqlite3.connect(path)) as source:
                    source.execute("VACUUM INTO ?", [str(scratch / path.name)])
            elif not path.name.startswith((store.FILE_NAME, database.FILE_NAME)):
                shutil.copy(path, scratch)
