"""The format of a backup: a tar archive of the files in `state_dir`."""

import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from gpuwarden_common.damage import MARK

ROUTE: Final = "/api/v1/backup"


def files_in(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob("*"))
        if path.is_file()
        and path.name != "lock"
        and MARK not in path.name
        and not path.name.endswith((".draft", "-shm", ".tar"))
    ]


def pack(files: Iterable[Path], archive: Path) -> None:
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in files:
            tar.add(path, path.name)
