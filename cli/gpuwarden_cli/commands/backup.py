"""`gpuwarden backup`."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons import backups
from gpuwarden_cli.output.terminal import print_json, say
from gpuwarden_common.errors import UserError


def command(
    file: Annotated[Path, Argument(metavar="FILE", help="The archive to write, as NAME.tar.")],
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Copy history and the server's state to a file. The server may be running."""
    if file.suffix != ".tar":
        raise UserError(f"A backup is a tar archive. End the name {file} in .tar.")
    settings = load_settings(config)
    try:
        # A failure must not leave a partial file, or destroy an earlier backup.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            (draft := Path(folder) / "backup").touch(0o600)
            if server is None and backups.files_in(settings.state_path):
                _from_this_host(settings, draft)
            else:
                Client(settings, server).download(backups.ROUTE, draft)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            size_bytes = draft.replace(file).stat().st_size
    except OSError as error:
        raise UserError(
            f"Cannot back up to {file}: {error}. Check the path, its rights and the free space."
        ) from None
    if as_json:
        return print_json({"file": os.fsencode(file).decode(errors="replace"), "bytes": size_bytes})
    return say(f"Wrote {file}. To restore it, unpack it with `tar -xf` into an empty state_dir.")


def _from_this_host(settings: Settings, archive: Path) -> None:
    """Ask the server that uses `state_dir`, and not http.url, which may be another one."""
    with settings.lock_path.open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if not (url := settings.lock_path.read_text()):
                raise UserError(
                    f"The server that uses {settings.state_path} has not given its address. "
                    "Try again once it has started, or name it with --server."
                ) from None
            Client(settings, url).download(backups.ROUTE, archive)
        else:
            backups.pack(backups.files_in(settings.state_path), archive)
