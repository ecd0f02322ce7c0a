"""Which agent's samples count for a node, and the skew of its clock."""

from gpuwarden_schemas import NodeSample
from gpuwarden_stream.engine.stored import Stored

SKEW_TOLERATED_MS = 60_000
BEHIND_CONFIRMED_AFTER_MS = 30_000
GAP_INTERVALS = 3
_AGENTS_REMEMBERED = 4


class AgentTracker(Stored):
    agent_id: str
    skew_ms: int = 0
    behind_since_ms: int | None = None
    former_agents: tuple[str, ...] = ()
    second_agent_since_ms: int | None = None
    second_agent_heard_ms: int | None = None

    def corrected_time(
        self, sample: NodeSample, broker_ms: int | None, last_ms: int | None
    ) -> int | None:
        """Return the sample's true time, or None if it is a repeat or a second agent's."""
        if sample.agent_id != self.agent_id and not self._accept_agent(sample, last_ms or 0):
            return None
        if broker_ms is not None:
            self._measure_skew(sample, broker_ms, first=last_ms is None)
        at_ms = sample.at_ms - self.skew_ms
        return at_ms if last_ms is None or at_ms > last_ms else None

    def has_second_agent(self, now_ms: int, interval_ms: int) -> bool:
        """Whether two agents have both been sending, for longer than a restart overlaps."""
        gap_ms = GAP_INTERVALS * interval_ms
        if self.second_agent_heard_ms is None or self.second_agent_since_ms is None:
            return False
        return (
            now_ms - self.second_agent_heard_ms
            <= gap_ms
            <= self.second_agent_heard_ms - self.second_agent_since_ms
        )

    def _accept_agent(self, sample: NodeSample, last_ms: int) -> bool:
        """Accept a new agent at once, and an earlier one only if the current one has stopped."""
        if sample.agent_id in self.former_agents:
            gap_ms = GAP_INTERVALS * sample.interval_ms
            if sample.at_ms - self.skew_ms - last_ms <= gap_ms:
                if (
                    self.second_agent_heard_ms is None
                    or last_ms - self.second_agent_heard_ms > gap_ms
                ):
                    self.second_agent_since_ms = last_ms
                self.second_agent_heard_ms = last_ms
                return False
        others = (agent for agent in self.former_agents if agent != sample.agent_id)
        self.former_agents = (*others, self.agent_id)[-_AGENTS_REMEMBERED:]
        self.agent_id = sample.agent_id
        return True

    def _measure_skew(self, sample: NodeSample, broker_ms: int, *, first: bool) -> None:
        # The correction changes only when it is far off, so a repeated sample gets the same time.
        skew_ms = (sample.sent_at_ms or sample.at_ms) - broker_ms
        if abs(skew_ms) <= SKEW_TOLERATED_MS // 2:
            self.skew_ms = 0
        elif skew_ms - self.skew_ms > SKEW_TOLERATED_MS:
            self.skew_ms = skew_ms
        elif self.skew_ms - skew_ms > SKEW_TOLERATED_MS and sample.sent_at_ms is not None:
            # One delayed message looks like a slow clock too, so wait for later ones to agree.
            self.behind_since_ms = self.behind_since_ms or broker_ms
            if not first and broker_ms - self.behind_since_ms < BEHIND_CONFIRMED_AFTER_MS:
                return
            self.skew_ms = skew_ms
        self.behind_since_ms = None
