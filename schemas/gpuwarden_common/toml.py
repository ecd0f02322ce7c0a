"""Reads the TOML files that people write."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from gpuwarden_common.decoding import decode_text
from gpuwarden_common.errors import UserError

_FILE_BYTES_MAX = 4 << 20


def read_toml(path: Path, what: str, named_by: str) -> dict[str, Any]:
    """Return a file's tables. Errors call it `what`, and send the reader to `named_by`."""
    subject = f"The {what} {path}"
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
        if len(data) > _FILE_BYTES_MAX:
            raise UserError(f"{subject} is over 4 MiB. Check {named_by}.")
    except OSError as error:
        raise UserError(
            f"Cannot read the {what} {path}: {error.strerror}. Check {named_by}."
        ) from None
    text = decode_text(data)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{subject} is not valid TOML: {error}. {_remedy(text, error)}") from None


def _remedy(text: str, error: Exception) -> str:
    """Point out mistakes that are hard to see. The line is not shown: it may hold a secret."""
    if place := re.search(r"at line (\d+), column (\d+)", str(error)):
        rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
        if rest.startswith("```"):
            return "Remove the Markdown fence."
        if rest.startswith("\r") and len(rest) > 1:
            return "Save it with Unix or Windows line ends."
        if not rest[:1].isascii():
            name = unicodedata.name(rest[0], "unusual character").lower()
            return f"Type the {name} there again, in plain ASCII."
    return "Fix that line."
