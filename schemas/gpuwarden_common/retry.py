"""When the next request to an outside service may start. The time is always an argument."""

import random
from collections import deque
from typing import Final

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
    """Exponential backoff: the delay doubles with each failure, until `succeeded` resets it.

    A loop that sleeps calls `next_delay`. One that polls calls `allows`, `attempt` and `failed`.
    """

    def __init__(self, minimum: float = 0.5, maximum: float = 30) -> None:
        self._minimum = minimum
        self._maximum = maximum
        self._delay = 0.0
        self._until = 0.0

    def next_delay(self, *, jitter: bool = False) -> float:
        """Count a failure and return how long to wait.

        Jitter takes off up to half, so that a fleet does not return to a server all at once.
        """
        self._delay = min(2 * self._delay or self._minimum, self._maximum)
        return self._delay * random.uniform(0.5, 1) if jitter else self._delay

    def allows(self, now: float) -> bool:
        return now >= self._until

    def attempt(self, now: float) -> None:
        """Note that a request starts. After a failure, no other starts until the next delay."""
        if self._delay:
            self._until = now + self.next_delay()

    def failed(self, now: float, retry_after_seconds: float = 0) -> None:
        if not self._delay:
            self._until = now + self.next_delay()
        self._until = max(self._until, now + min(retry_after_seconds, _RETRY_AFTER_SECONDS_MAX))

    def succeeded(self) -> None:
        self._delay = self._until = 0.0
