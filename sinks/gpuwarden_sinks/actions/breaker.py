"""The circuit breaker's state. The server's disk and the Lease each keep a copy."""

from typing import Protocol, Self

from msgspec import Struct
from msgspec.structs import replace


class BreakerSettings(Protocol):
    @property
    def breaker_window_seconds(self) -> float: ...


class Breaker(Struct, frozen=True, kw_only=True):
    """`stops` has the time of each recent action, by the id of what it stopped."""

    stops: dict[str, int] = {}
    tripped_at_ms: int | None = None
    reset_at_ms: int = 0

    def recent(self, now_ms: int, settings: BreakerSettings) -> dict[str, int]:
        horizon_ms = now_ms - settings.breaker_window_seconds * 1000
        return {id_: at_ms for id_, at_ms in self.stops.items() if at_ms > horizon_ms}

    def stops_left(self, limit: int, now_ms: int, settings: BreakerSettings) -> int:
        """Return how many more stops are allowed now."""
        if self.tripped_at_ms is not None:
            return 0
        return max(0, limit - len(self.recent(now_ms, settings)))

    def with_stop(self, id_: str, limit: int, now_ms: int, settings: BreakerSettings) -> Self:
        # Whatever the clocks say, a stop comes after the reset that allowed it.
        at_ms = max(now_ms, self.reset_at_ms + 1)
        stops = self.recent(now_ms, settings) | {id_: at_ms}
        tripped_at_ms = self.tripped_at_ms or (at_ms if len(stops) >= limit else None)
        return replace(self, stops=stops, tripped_at_ms=tripped_at_ms)

    def was_tripped_by(self, id_: str) -> bool:
        return self.stops.get(id_, -1) == self.tripped_at_ms

    def without(self, id_: str) -> Self:
        """Take back a stop that is known not to have happened."""
        return replace(
            self,
            stops={other: at_ms for other, at_ms in self.stops.items() if other != id_},
            tripped_at_ms=None if self.was_tripped_by(id_) else self.tripped_at_ms,
        )

    def reset(self, now_ms: int) -> "Breaker":
        times = (now_ms, self.reset_at_ms, self.tripped_at_ms or 0, *self.stops.values())
        return Breaker(reset_at_ms=max(times))

    def merged(self, other: "Breaker") -> "Breaker":
        """Keep all that either copy has seen since the later reset."""
        reset_at_ms = max(self.reset_at_ms, other.reset_at_ms)
        trips = [at for at in (self.tripped_at_ms, other.tripped_at_ms) if at and at > reset_at_ms]
        return Breaker(
            stops={id_: at for id_, at in (self.stops | other.stops).items() if at > reset_at_ms},
            tripped_at_ms=min(trips, default=None),
            reset_at_ms=reset_at_ms,
        )


def share_limit(total: int, ratio: float, most: int) -> int:
    """Round down, so that no more than the share is ever stopped, but allow at least one."""
    return max(1, min(most, int(round(total * ratio, 6))))
