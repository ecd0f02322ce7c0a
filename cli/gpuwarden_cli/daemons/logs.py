"""A daemon's log, on standard error."""

import logging
import time
from typing import Any

from gpuwarden_common.text import printable


class _Formatter(logging.Formatter):
    """One line for each record, in UTC, even if a pod's name has control characters."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        # The Kafka client logs a leader election as an error. We report what lasts.
        level = "WARNING" if record.name.startswith("aiokafka") else record.levelname
        return f"{at} {level} {record.name} {printable(record.message)}"

    def formatException(self, ei: Any) -> str:
        return "\n".join(map(printable, super().formatException(ei).split("\n")))


class _LibraryRepeats(logging.Filter):
    """Logs each message of a library once a minute. Kafka clients retry ten times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0
        self._logged: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith("gpuwarden"):
            return True
        if (minute := int(record.created // 60)) != self._minute:
            self._minute, self._logged = minute, set()
        new = str(record.msg) not in self._logged
        self._logged.add(str(record.msg))
        return new


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handler.addFilter(_LibraryRepeats())
    # Libraries stay at warnings: below that they print URLs and settings, which hold secrets.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("common", "agent", "stream", "sinks", "cli"):
        logging.getLogger(f"gpuwarden_{package}").setLevel(level.upper())
