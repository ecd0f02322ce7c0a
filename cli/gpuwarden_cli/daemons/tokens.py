"""The API token: the configured one, or one that the server keeps in its state folder."""

import os
import secrets
from pathlib import Path

from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.damage import set_aside
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Secret

_TOKEN_LENGTH_MIN = 16


def server_token(settings: Settings) -> Secret:
    """Return the token. Create the state folder, and a token if none is configured."""
    path = settings.state_path / "token"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if settings.http.token is None:
            _make_token(path)
    except OSError as error:
        raise UserError(
            f"Cannot write in {path.parent}: {error.strerror}. Set state_dir to a writable folder."
        ) from None
    token = settings.http.token or Secret(file=str(path))
    read_token = settings.http.read_token
    if token.reveal() == (read_token and read_token.reveal()):
        raise UserError("http.read_token is the same as the token that may write. Change either.")
    return token


def _make_token(path: Path) -> None:
    """Keep the token, unless it is not text, or was cut so short that it could be guessed."""
    if path.exists() and (data := path.read_bytes()):
        text = data.decode(errors="surrogateescape").strip()
        if text and text.isprintable() and (data.endswith(b"\n") or len(text) >= _TOKEN_LENGTH_MIN):
            return
        set_aside(path, "it is cut off, or is not text", "Use the new token in that file.")
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(secrets.token_urlsafe(32) + "\n")


def client_token(settings: Settings) -> str | None:
    """Return the token, or else the read-only one, if this user has either."""
    if settings.http.token is not None:
        return settings.http.token.reveal()
    try:
        return (settings.state_path / "token").read_text(errors="replace").strip()
    except OSError:
        return settings.http.read_token.reveal() if settings.http.read_token else None
