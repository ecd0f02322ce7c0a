"""Logs a lasting problem when it starts, changes and ends, and not at every attempt."""

import logging
import time
from collections.abc import Hashable

_REASONS_MAX = 16


class ProblemLog:
    """One thing that can be wrong. `reason` is why it is wrong now, or None.

    Each reason is logged once in `repeat_seconds`, and `over` is logged when the problem ends.
    """

    def __init__(
        self,
        log: logging.Logger,
        over: str = "",
        *,
        level: int = logging.WARNING,
        repeat_seconds: float = 900,
    ) -> None:
        self.reason: str | None = None
        self._log = log
        self._over = over
        self._level = level
        self._repeat_seconds = repeat_seconds
        self._logged: set[Hashable] = set()
        self._logged_since = -repeat_seconds
        self._must_log_end = False

    def report(self, reason: str, *, key: Hashable = None, exc_info: bool = False) -> None:
        """Reasons with the same `key` count as one, for text that differs every time."""
        self.reason = reason
        if (now := time.monotonic()) - self._logged_since >= self._repeat_seconds:
            self._logged, self._logged_since = set(), now
        key = reason if key is None else key
        # `clear` does not forget what was logged, so a flapping fault cannot fill the log.
        if key not in self._logged and len(self._logged) < _REASONS_MAX:
            self._logged.add(key)
            self._must_log_end = True
            self._log.log(self._level, "%s", reason, exc_info=exc_info)

    def clear(self) -> None:
        if self._must_log_end and self._over:
            self._log.info("%s", self._over)
        self.reason, self._must_log_end = None, False
