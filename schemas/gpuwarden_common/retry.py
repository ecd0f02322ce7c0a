"""When the next request to an outside service may start. The time is always an argument."""

from collections import deque
from typing import Final

_DELAY_SECONDS_MIN: Final = 0.5
_DELAY_SECONDS_MAX: Final = 30
_RETRY_AFTER_SECONDS_MAX: Final = 300


class RateWindow:
    """Counts the requests of the last so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._starts: deque[float] = deque()

    def used(self, now: float) -> int:
        while self._starts and self._starts[0] <= now - self._seconds:
            self._starts.popleft()
        return len(self._starts)

    def spend(self, now: float) -> None:
        self._starts.append(now)

    def refund(self, spent_at: float) -> None:
        if spent_at in self._starts:
            self._starts.remove(spent_at)


class Backoff:
    """After a failure, lets one request through at a time, at doubling intervals, for ever."""

    def __init__(self) -> None:
        self._delay = 0.0
        self._until = 0.0

    def allows(self, now: float) -> bool:
        return now >= self._until

    def attempt(self, now: float) -> None:
        if self._delay:
            self._delay = min(2 * self._delay, _DELAY_SECONDS_MAX)
            self._until = now + self._delay

    def failed(self, now: float, retry_after_seconds: float = 0) -> None:
        if not self._delay:
            self._delay = _DELAY_SECONDS_MIN
            self._until = now + self._delay
        self._until = max(self._until, now + min(retry_after_seconds, _RETRY_AFTER_SECONDS_MAX))

    def succeeded(self) -> None:
        self._delay = self._until = 0.0
