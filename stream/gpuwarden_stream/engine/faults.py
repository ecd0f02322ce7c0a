"""A GPU's current causes of bad health. The table of causes says what may clear each one."""

from gpuwarden_common.health_causes import CAUSES, Clears
from gpuwarden_stream.engine.config import ms
from gpuwarden_stream.engine.stored import Stored


class Faults(Stored):
    """The codes of a GPU's current causes. A healthy GPU has no such object."""

    latched: list[str] = []
    """The causes of CRIT."""
    warnings: dict[str, int] = {}
    """The causes of WARN, and when each was last seen."""
    heat: str = ""
    """The cause of HOT."""
    throttled_since_ms: int | None = None
    cool_since_ms: int | None = None
    answering_since_ms: int | None = None
    overheated_celsius: int = 0
    overheated_limit_celsius: int = 0
    lasted_ms: dict[str, int] = {}
    """For each cause that must last, the time with its sign less the time without it."""
    link_width: int = 0
    """The width of a PCIe link that is too narrow."""

    @property
    def codes(self) -> tuple[str, ...]:
        """The worst first."""
        return (*self.latched, *filter(None, [self.heat]), *self.warnings)

    def add(self, code: str, at_ms: int) -> None:
        """Record a cause under the state that the table gives it."""
        state = CAUSES[code].state
        if state == "WARN":
            self.warnings[code] = at_ms
        elif state == "HOT":
            self.heat = code
        elif code not in self.latched:
            self.latched.append(code)

    def add_if_lasting(
        self, code: str, shown: bool, at_ms: int, span_ms: int, seconds: float
    ) -> None:
        """Count a span for or against a cause, so that a short break does not hide it."""
        lasted_ms = self.lasted_ms.pop(code, 0) + (span_ms if shown else -span_ms)
        if lasted_ms > 0:
            self.lasted_ms[code] = min(lasted_ms, ms(seconds))
        if shown and (lasted_ms >= ms(seconds) or code in self.warnings):
            self.add(code, at_ms)

    def clear(self, by: Clears, *only: str) -> None:
        """Clear the causes that this evidence ends: all of them, or `only` these."""
        for code in only or self.codes:
            if by in CAUSES[code].clears:
                self.warnings.pop(code, None)
                self.lasted_ms.pop(code, None)
                if code in self.latched:
                    self.latched.remove(code)
                elif code == self.heat:
                    self.heat = ""

    def restart_timeline(self, at_ms: int) -> None:
        self.warnings = {code: min(seen_ms, at_ms) for code, seen_ms in self.warnings.items()}
        self.throttled_since_ms = self.cool_since_ms = self.answering_since_ms = None
