"""Damaged files in the state folder are renamed and reported, and never deleted."""

import logging
import time
from pathlib import Path
from typing import Final

from gpuwarden_common.errors import UserError

log = logging.getLogger(__name__)

MARK: Final = ".damaged-"


class Damaged(UserError):
    """The stored bytes are wrong. A newer format, a full disk or a missing right is not damage."""


def set_aside(path: Path, cause: str, consequence: str) -> None:
    """Rename a closed file, together with its database's write-ahead log."""
    kept = f"{path}{MARK}{time.time_ns() // 1000}"
    try:
        # The log goes first, so that a crash cannot leave it to be applied to a new file.
        for ending in (".wal", "-wal", "-shm", ""):
            if (part := Path(f"{path}{ending}")).exists():
                part.rename(kept + ending)
    except OSError as error:
        raise UserError(
            f"{path} is damaged ({cause}), and cannot be renamed: {error.strerror}. "
            "Check the permissions of state_dir."
        ) from None
    log.error("%s is damaged (%s), and was set aside as %s. %s", path, cause, kept, consequence)
