"""Connects the local driver to a fleet view that runs on the messages' own time."""

from collections.abc import Callable, Iterable

from gpuwarden_schemas import Demand, Telemetry, Usage
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_stream.engine.engine import Outputs
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.local import LocalDriver


def apply_outputs(outputs: Outputs, fleet: Fleet) -> None:
    """Bring a fleet view up to date, as the state and findings topics would."""
    for finding in outputs.findings:
        fleet.apply(finding)
    for state in outputs.states:
        fleet.apply(state)
    for key in outputs.forgotten:
        fleet.forget_node(key)


class Pipeline:
    """Feed it messages in order of time. The fleet view is brought up to date at every tick."""

    def __init__(self, rules: Rules) -> None:
        self.driver = LocalDriver(rules)
        self.fleet = Fleet(lambda: self.driver.now_ms)
        self.fleet.set_caught_up(True)
        self.on_usage: list[Callable[[Usage], None]] = []
        self.on_tick: list[Callable[[], None]] = []

    def feed(self, message: Telemetry | Demand, broker_ms: int | None = None) -> None:
        if isinstance(message, Demand):
            self.fleet.apply(message)
        else:
            self._apply_ticks(self.driver.play(message, broker_ms))

    def advance(self, to_ms: int) -> None:
        self._apply_ticks(self.driver.advance(to_ms))

    def flush(self) -> None:
        """Bring the fleet view up to date between two ticks."""
        self._apply(self.driver.drain())

    def finish(self) -> None:
        self._apply(self.driver.finish())

    def _apply_ticks(self, ticks: Iterable[Outputs]) -> None:
        for outputs in ticks:
            self._apply(outputs)
            for listener in self.on_tick:
                listener()

    def _apply(self, outputs: Outputs) -> None:
        apply_outputs(outputs, self.fleet)
        for record in outputs.usage:
            for listener in self.on_usage:
                listener(record)
