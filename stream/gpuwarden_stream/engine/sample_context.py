"""What a node's GPUs need to know about the sample that is being processed."""

from collections.abc import Callable

from gpuwarden_schemas import HoldingUsage, NodeSample
from gpuwarden_stream.engine.agent_tracker import GAP_INTERVALS
from gpuwarden_stream.engine.config import EngineConfig
from gpuwarden_stream.engine.holdings import HolderLookup


class SampleContext:
    """One node sample on its way through the node's GPUs, and what it has changed so far."""

    def __init__(
        self,
        sample: NodeSample,
        at_ms: int,
        phase_ms: int,
        config: EngineConfig,
        load_lookup: Callable[[], HolderLookup],
        add_rows: Callable[[list[HoldingUsage]], None],
    ) -> None:
        self.config = config
        self.at_ms = at_ms
        self.gap_ms = GAP_INTERVALS * sample.interval_ms
        self.interval_ms = sample.interval_ms
        self.steady_ms = 0
        self.phase_ms = phase_ms
        self.new_indexes: tuple[int | None, ...] = ()
        self.changed = self.reprice = False
        self.due = False
        """Whether a slice or a usage span has ended. Unlike a change, that is no news."""
        self.unanswered = self.link_widened = self.has_xids = False
        self.add_rows = add_rows
        self._load_lookup = load_lookup
        self._lookup: HolderLookup | None = None

    def lookup(self) -> HolderLookup:
        """Return the lookup. It means decompressing the node's facts, so it is made only once."""
        if self._lookup is None:
            self._lookup = self._load_lookup()
        return self._lookup
