"""Logs a lasting problem when it starts, changes and ends, and not at every attempt."""

import logging
import time

_REMINDER_SECONDS = 900
_REASONS_MAX = 16


class ProblemLog:
    """One thing that can be wrong. `reason` is why it is wrong now, or None."""

    def __init__(self, log: logging.Logger, over: str = "") -> None:
        self.reason: str | None = None
        self._log = log
        self._over = over
        self._said: set[str] = set()
        self._said_since = 0.0
        self._owes_relief = False

    def report(self, reason: str) -> None:
        self.reason = reason
        if (now := time.monotonic()) - self._said_since > _REMINDER_SECONDS:
            self._said, self._said_since = set(), now
        # What was said outlives `clear`, so that a fault that flaps cannot fill the log.
        if reason not in self._said and len(self._said) < _REASONS_MAX:
            self._said.add(reason)
            self._owes_relief = True
            self._log.warning("%s", reason)

    def clear(self) -> None:
        if self._owes_relief and self._over:
            self._log.info("%s", self._over)
        self.reason, self._owes_relief = None, False
