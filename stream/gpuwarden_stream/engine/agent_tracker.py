"""Which agent's samples count for a node, the skew of its clock, and its dropped samples."""

from gpuwarden_schemas import NodeSample
from gpuwarden_stream.engine.stored import Stored

SKEW_TOLERATED_MS = 60_000
BEHIND_CONFIRMED_AFTER_MS = 30_000
GAP_INTERVALS = 3
TROUBLE_SHOWN_MS = 900_000
SET_BACK_FROM_MS = 2 * SKEW_TOLERATED_MS
_AGENTS_REMEMBERED = 4
_FAULT_SAMPLES_REMEMBERED = 32


class AgentTracker(Stored):
    agent_id: str
    skew_ms: int = 0
    behind_since_ms: int | None = None
    former_agents: tuple[str, ...] = ()
    second_agent_since_ms: int | None = None
    second_agent_heard_ms: int | None = None
    is_live: bool = False
    """Whether the latest sample that counted had a sending time, which recordings lack."""
    fault_samples: tuple[int, ...] = ()
    """The own times of the latest samples that showed a new fault, which tell their repeats."""
    trouble_at_ms: int | None = None
    """When samples were last dropped that were surely no repeats, or the timeline restarted."""
    dropped: int = 0
    set_back_ms: int = 0

    def corrected_time(
        self, sample: NodeSample, broker_ms: int | None, last_ms: int | None
    ) -> int | None:
        """Return the sample's true time, or None if it is a second agent's."""
        if sample.agent_id != self.agent_id and not self._accept_agent(sample, last_ms or 0):
            return None
        if broker_ms is not None:
            self._measure_skew(sample, broker_ms, first=last_ms is None)
        return sample.at_ms - self.skew_ms

    def remember_fault(self, sample: NodeSample) -> None:
        self.fault_samples = (*self.fault_samples, sample.at_ms)[-_FAULT_SAMPLES_REMEMBERED:]

    def in_trouble(self, now_ms: int) -> bool:
        return self.trouble_at_ms is not None and now_ms - self.trouble_at_ms < TROUBLE_SHOWN_MS

    def note_trouble(self, now_ms: int, *, dropped: int = 0, set_back_ms: int = 0) -> None:
        if not self.in_trouble(now_ms):
            self.dropped = self.set_back_ms = 0
        self.trouble_at_ms = now_ms
        self.dropped += dropped
        if set_back_ms:
            self.set_back_ms = set_back_ms
            self.second_agent_since_ms = self.second_agent_heard_ms = None

    def has_second_agent(self, now_ms: int, interval_ms: int, hold_ms: int) -> bool:
        """Whether two agents have both been sending, for longer than a restart overlaps."""
        gap_ms = GAP_INTERVALS * interval_ms + hold_ms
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
            gap_ms = GAP_INTERVALS * sample.interval_ms + sample.hold_ms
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
            self.behind_since_ms = min(self.behind_since_ms or broker_ms, broker_ms)
            if not first and broker_ms - self.behind_since_ms < BEHIND_CONFIRMED_AFTER_MS:
                return
            self.skew_ms = skew_ms
        self.behind_since_ms = None
