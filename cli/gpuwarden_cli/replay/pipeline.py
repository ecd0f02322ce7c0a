"""The engine and a fleet view in one process, on the messages' own time."""

from collections.abc import Callable

from gpuwarden_schemas import Demand, NodeSample, Telemetry, Tick, Usage
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_stream.engine.engine import Engine, Outputs
from gpuwarden_stream.engine.settings import Rules

TICK_MS = 10_000
_LONG_GAP_TICKS = 360


def show(outputs: Outputs, fleet: Fleet) -> None:
    """Bring a fleet view up to date, as the state and findings topics would."""
    for finding in outputs.findings:
        fleet.apply(finding)
    for state in outputs.states:
        fleet.apply(state)
    for key in outputs.forgotten:
        fleet.forget_node(key)


class Pipeline:
    """Feed it messages in order of time. The fleet is brought up to date at every tick.

    With `ticks=False` the input has ticks of its own, as the telemetry topic does.
    """

    def __init__(self, rules: Rules, *, ticks: bool = True) -> None:
        self.now_ms = 0
        self.fleet = Fleet(lambda: self.now_ms)
        self.fleet.caught_up = True
        self.on_usage: list[Callable[[Usage], None]] = []
        self.on_tick: list[Callable[[], None]] = []
        self.engine = Engine(rules)
        self._ticks = ticks
        self._next_tick_ms: int | None = None

    def feed(self, message: Telemetry | Demand, broker_ms: int | None = None) -> None:
        if isinstance(message, Demand):
            self.fleet.apply(message)
            return
        if self._ticks and isinstance(message, NodeSample):
            # Samples of the tick's own moment come before it, so that it sees them.
            self.advance(message.at_ms - 1)
        self.engine.feed(message, self.engine.memory.next_offset, broker_ms)
        if isinstance(message, NodeSample | Tick):
            self.now_ms = max(self.now_ms, broker_ms or message.at_ms)
        if isinstance(message, Tick):
            self.flush()
            for listener in self.on_tick:
                listener()

    def advance(self, to_ms: int) -> None:
        """Let time pass, with a tick every ten seconds; in a gap of hours, in growing steps."""
        if self._next_tick_ms is None:
            self._next_tick_ms = to_ms - to_ms % TICK_MS + TICK_MS
        step_ms, count = TICK_MS, 0
        while self._next_tick_ms <= to_ms:
            self.feed(Tick(at_ms=self._next_tick_ms, interval_ms=step_ms))
            count += 1
            left_ms = (to_ms - self._next_tick_ms) // TICK_MS * TICK_MS
            step_ms = max(min(TICK_MS << (count // _LONG_GAP_TICKS), left_ms), TICK_MS)
            self._next_tick_ms += step_ms

    def flush(self) -> None:
        """Bring the fleet up to date now."""
        outputs = self.engine.drain()
        show(outputs, self.fleet)
        for record in outputs.usage:
            for listener in self.on_usage:
                listener(record)

    def finish(self) -> None:
        """Close the usage spans, and show every node as of its last sample."""
        self.engine.finish()
        self.flush()
