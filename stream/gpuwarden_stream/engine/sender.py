"""Which agent speaks for a node, and how wrong its clock is."""

from gpuwarden_schemas import NodeSample
from gpuwarden_stream.engine.stored import Stored

SKEW_TOLERATED_MS = 60_000
BEHIND_PROOF_MS = 30_000
GAP_INTERVALS = 3
_AGENTS_REMEMBERED = 4


class Sender(Stored):
    agent_id: str
    skew_ms: int = 0
    behind_since_ms: int | None = None
    former_agents: tuple[str, ...] = ()
    rival_since_ms: int | None = None
    rival_heard_ms: int | None = None

    def date(self, sample: NodeSample, broker_ms: int | None, last_ms: int | None) -> int | None:
        """Return the sample's true time, or None if it is a repeat or a second agent's."""
        if sample.agent_id != self.agent_id and not self._admit(sample, last_ms or 0):
            return None
        if broker_ms is not None:
            self._measure_skew(sample, broker_ms, first=last_ms is None)
        at_ms = sample.at_ms - self.skew_ms
        return at_ms if last_ms is None or at_ms > last_ms else None

    def has_rival(self, now_ms: int, interval_ms: int) -> bool:
        """Whether two agents have both been sending, for longer than a restart overlaps."""
        gap_ms = GAP_INTERVALS * interval_ms
        if self.rival_heard_ms is None or self.rival_since_ms is None:
            return False
        return now_ms - self.rival_heard_ms <= gap_ms <= self.rival_heard_ms - self.rival_since_ms

    def _admit(self, sample: NodeSample, last_ms: int) -> bool:
        """The newest agent speaks for the node. An older one does only once that falls silent."""
        if sample.agent_id in self.former_agents:
            gap_ms = GAP_INTERVALS * sample.interval_ms
            if sample.at_ms - self.skew_ms - last_ms <= gap_ms:
                if self.rival_heard_ms is None or last_ms - self.rival_heard_ms > gap_ms:
                    self.rival_since_ms = last_ms
                self.rival_heard_ms = last_ms
                return False
        others = (agent for agent in self.former_agents if agent != sample.agent_id)
        self.former_agents = (*others, self.agent_id)[-_AGENTS_REMEMBERED:]
        self.agent_id = sample.agent_id
        return True

    def _measure_skew(self, sample: NodeSample, broker_ms: int, *, first: bool) -> None:
        # The correction stays fixed until it is well off, so that a repeat gets the same time.
        skew_ms = (sample.sent_at_ms or sample.at_ms) - broker_ms
        if abs(skew_ms) <= SKEW_TOLERATED_MS // 2:
            self.skew_ms = 0
        elif skew_ms - self.skew_ms > SKEW_TOLERATED_MS:
            self.skew_ms = skew_ms
        elif self.skew_ms - skew_ms > SKEW_TOLERATED_MS and sample.sent_at_ms is not None:
            # A message that was held up on its way looks the same, but the next one does not.
            self.behind_since_ms = self.behind_since_ms or broker_ms
            if not first and broker_ms - self.behind_since_ms < BEHIND_PROOF_MS:
                return
            self.skew_ms = skew_ms
        self.behind_since_ms = None
