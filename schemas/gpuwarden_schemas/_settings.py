"""The building blocks of settings."""

import os
from pathlib import Path
from typing import Any

from msgspec import Meta, Struct

from gpuwarden_schemas._decoding import decode_text
from gpuwarden_schemas._errors import UserError


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the settings file. `__post_init__` may raise ValueError to refuse it."""


def about(description: str, **limits: Any) -> Meta:
    """Describe a setting for the reference page, and bound its values."""
    return Meta(description=description, **limits)


class Secret(Section, frozen=True):
    """Where a secret is kept: a file or an environment variable. It never holds the value."""

    file: str = ""
    env: str = ""

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.env):
            raise ValueError('write either { file = "PATH" } or { env = "NAME" }')

    def reveal(self) -> str:
        """Read the value now, so that a rotated file takes effect."""
        place = self.file or f"${self.env}"
        try:
            path = Path(self.file).expanduser()
            value = decode_text(path.read_bytes()) if self.file else os.environ.get(self.env, "")
        except OSError as error:
            cause = error.strerror
            raise UserError(f"Cannot read the secret in {place}: {cause}. Fix the file.") from None
        if not value.strip():
            raise UserError(f"The secret in {place} is empty. Put the value there.")
        return value.strip()
