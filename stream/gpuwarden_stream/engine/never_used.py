"""The time of a holder that ends before its first verdict without having worked."""

from collections.abc import Iterator, Sequence

from gpuwarden_common.waste import NEVER_USED
from gpuwarden_schemas import HoldingUsage
from gpuwarden_stream.engine.config import EngineConfig
from gpuwarden_stream.engine.holdings import TrackedHolding, same_holder
from gpuwarden_stream.engine.stored import Stored


class UnusedTime(Stored):
    """What has been booked to a holder that has had neither work nor a verdict so far."""

    holding: TrackedHolding
    counted_to_ms: int
    held_ms: int = 0
    observed_ms: int = 0
    booked_ms: int = 0
    nano_usd: int | None = None

    def place_in(self, holdings: Sequence[TrackedHolding]) -> int | None:
        holder = self.holding.holder
        return next((n for n, h in enumerate(holdings) if same_holder(h.holder, holder)), None)

    def add(self, row: HoldingUsage | None, observed_ms: int, at_ms: int) -> None:
        self.held_ms += max(at_ms - self.counted_to_ms, 0)
        self.observed_ms += observed_ms
        self.counted_to_ms = at_ms
        if row is not None:
            self.booked_ms += row.verdict_ms.get("warming", 0)
            if "warming" in row.cost_nano_usd:
                self.nano_usd = (self.nano_usd or 0) + row.cost_nano_usd["warming"]

    def is_waste(self, config: EngineConfig) -> bool:
        """Whether there were enough readings to say that the holder never worked."""
        if self.holding.holder.kind == "unknown" and self.held_ms <= config.grace_ms:
            # Memory is often still in use just after a named holder has gone.
            return False
        enough_ms = config.rules.observed_ratio_min * self.held_ms
        return self.booked_ms > 0 and self.observed_ms >= enough_ms

    def row(self, uuid: str, instance: int | None, profile: str, gpu_share: float) -> HoldingUsage:
        return HoldingUsage(
            uuid=uuid,
            instance=instance,
            profile=profile,
            gpu_share=gpu_share,
            holder=self.holding.holder,
            workload=self.holding.workload,
            team=self.holding.team,
            samples=0,
            verdict_ms={},
            reclassified_ms={NEVER_USED: self.booked_ms},
            reclassified_nano_usd={} if self.nano_usd is None else {NEVER_USED: self.nano_usd},
        )


def after_arrival(
    unused: Sequence[UnusedTime], holding: TrackedHolding, is_new: bool, at_ms: int
) -> Iterator[UnusedTime]:
    """Start the count of a new holder, or take up that of one that has returned."""
    for each in unused:
        if same_holder(each.holding.holder, holding.holder):
            each.counted_to_ms, is_new = at_ms, False
            yield each
        elif each.holding.holder.kind != "unknown" or each.counted_to_ms < at_ms:
            # What is left out is a guess that has just been given a name, and so has not ended.
            yield each
    if is_new:
        yield UnusedTime(holding, at_ms)
