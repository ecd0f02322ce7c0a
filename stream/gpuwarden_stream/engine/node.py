"""One node: its GPUs, its facts and its usage span."""

import zlib
from collections.abc import Iterator

import msgspec

from gpuwarden_common.health_causes import GONE, worst_remedy
from gpuwarden_common.limits import GPUS_PER_NODE_MAX, PROMETHEUS_SOURCE, USAGE_SPAN_MS
from gpuwarden_schemas import (
    GpuSample,
    GpuUsage,
    HoldingUsage,
    JobOutcome,
    NodeFacts,
    NodeSample,
    NodeUsage,
)
from gpuwarden_stream.engine import device_holders, siblings
from gpuwarden_stream.engine.agent_tracker import AgentTracker
from gpuwarden_stream.engine.config import EngineConfig, ms
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.health import answers
from gpuwarden_stream.engine.holdings import HolderLookup
from gpuwarden_stream.engine.open_findings import OpenFindings
from gpuwarden_stream.engine.sample_context import SampleContext
from gpuwarden_stream.engine.stored import Stored, shared, written_often

_ROWS_PER_RECORD_MAX = 400

_FACTS = msgspec.msgpack.Decoder(NodeFacts)


@written_often
class Node(Stored):
    """`heard_ms` and `facts_heard_ms` are on the tick clock. All other times are the samples'."""

    cluster: str
    name: str
    first_heard_at_ms: int
    heard_ms: int
    findings: OpenFindings
    agent: AgentTracker | None = None
    at_ms: int | None = None
    interval_ms: int = 0
    source: str = ""
    steady_since_ms: int = 0
    """Since when that source has reported without a gap."""
    gpus: dict[str, Gpu] = {}
    most_gpus: int = 0
    silent: bool = False
    packed_facts: bytes = b""
    """Compressed, since facts are seldom needed and would outweigh the windows."""
    facts_heard_ms: int | None = None
    unclaimed_since_ms: int | None = None
    usage_from_ms: int = 0
    closed_rows: tuple[HoldingUsage, ...] = ()
    closed_gpus: tuple[GpuUsage, ...] = ()
    phase_ms: int = 0
    """How long after the clock's minute its slices and usage spans end."""
    booked_from_ms: int = 0
    booked_before_ms: int = 0
    """Usage has been booked up to this time, and again from `booked_from_ms` on."""
    booked_ahead: tuple[int, int] | None = None
    """A period that was booked before the clock was set back, and must not be booked again."""
    unanswered_since_ms: int | None = None
    """Since when none of its GPUs has answered."""
    catching_up: bool = False
    """Whether its sender has later samples to come."""
    source_problem: str = ""
    """Why Prometheus gives no samples. Only one node has this for the whole fleet."""
    replayed: bool = False
    early_outcomes: tuple[JobOutcome, ...] = ()
    """The outcomes that came before any sample."""
    hold_ms: int = 0
    """How long its agent may keep a sample before sending it."""

    def facts(self) -> NodeFacts | None:
        return _FACTS.decode(zlib.decompress(self.packed_facts)) if self.packed_facts else None

    def devices(self) -> Iterator[tuple[Gpu, Device]]:
        """Yield the devices of the latest sample, and those that are missing from it by a fault."""
        for gpu in self.gpus.values():
            if gpu.at_ms == self.at_ms or gpu.health.state == "CRIT":
                for device in gpu.devices:
                    yield gpu, device

    def observe(
        self,
        sample: NodeSample,
        at_ms: int,
        offset: int,
        config: EngineConfig,
        usage: list[NodeUsage],
    ) -> SampleContext:
        """Take in a sample, adding closed spans to `usage`. Return what it has changed."""
        context = SampleContext(
            sample, at_ms, self.phase_ms, config, self._holder_lookup, self._add_rows
        )
        if self.booked_ahead and (self.at_ms or 0) <= self.booked_ahead[0] < at_ms:
            usage += self.close_usage(offset)
        if sample.source != self.source or sample.replayed != self.replayed:
            self.replayed = sample.replayed
            self.source, self.steady_since_ms, context.changed = shared(sample.source), at_ms, True
        span_ms = at_ms - (self.at_ms or 0)
        if self.at_ms is None or span_ms > context.gap_ms:
            span_ms, self.steady_since_ms = 0, at_ms
            if self.at_ms in (None, self.usage_from_ms) or self._span_is_over(at_ms):
                usage += self.close_usage(offset)
                if self.at_ms is None:
                    self.first_heard_at_ms = min(self.first_heard_at_ms, at_ms)
                elif self.at_ms > self.booked_from_ms:
                    self.booked_before_ms = self.at_ms
                self.usage_from_ms = self.booked_from_ms = at_ms
        context.steady_ms = at_ms - self.steady_since_ms
        gpus = self.gpus
        listed = 0
        for reading in sample.gpus:
            if (gpu := gpus.get(reading.uuid)) is None:
                gpu = gpus[reading.uuid] = Gpu.new(reading, at_ms, config)
                context.new_indexes += (reading.index,)
            elif gpu.at_ms == at_ms:
                continue
            elif gpu.at_ms < self.usage_from_ms:
                gpu.skip_absence(at_ms)
            gpu.observe(reading, context)
            gpu.absent_ms = 0
            listed += 1
        if context.new_indexes and len(context.new_indexes) == listed:
            self._drop_former_gpus(sample.lists_all_gpus, context)
        if context.unanswered:
            self._handle_unanswered(sample, span_ms, context)
        elif self.unanswered_since_ms is not None:
            self.unanswered_since_ms = None
        if context.has_xids and self.agent is not None:
            self.agent.remember_fault(sample)
        if context.link_widened:
            siblings.compare_links(self.gpus, sample)
        if listed > self.most_gpus:
            self.most_gpus, context.reprice = listed, True
        if listed < len(gpus):
            self._handle_missing_gpus(listed, sample.lists_all_gpus, span_ms, context)
        self.at_ms, self.interval_ms, self.hold_ms = at_ms, sample.interval_ms, sample.hold_ms
        if self.early_outcomes and gpus:
            outcomes, self.early_outcomes = self.early_outcomes, ()
            for outcome in outcomes:
                self.note_outcome(outcome, config)
        if context.reprice:
            self._reprice(self.facts())
            context.changed = True
        if self._span_is_over(at_ms) or len(self.closed_rows) > _ROWS_PER_RECORD_MAX:
            self._settle_unused(at_ms, config)
            usage += self.close_usage(offset)
            context.due = True
        if self.booked_ahead and at_ms >= self.booked_ahead[1]:
            usage += self.close_usage(offset)
            self.booked_ahead = None
        return context

    def _settle_unused(self, now_ms: int | None, config: EngineConfig) -> None:
        """Book `never_used` for holders that will not return. With no `now_ms`, none will."""
        for gpu in self.gpus.values():
            self._add_rows(gpu.settle_unused(now_ms, config))

    def worsen(self, sample: NodeSample, at_ms: int, now_ms: int, config: EngineConfig) -> bool:
        """Take the faults from a sample that was dropped for its time. Return if any was new."""
        worsened = False
        for reading in sample.gpus:
            gpu = self.gpus.get(reading.uuid)
            if gpu is None and self.at_ms is not None and at_ms <= self.at_ms:
                continue  # It has been replaced since.
            gpu = gpu or Gpu.new(reading, now_ms - 1, config)
            if at_ms <= gpu.health.recovered_ms:
                # Its readings may show what has been mended since, but an event is still news.
                reading = GpuSample(uuid=reading.uuid, xids=reading.xids)
            if gpu.health.worsen(reading, gpu.model, now_ms, config):
                self.gpus[gpu.uuid], worsened = gpu, True
        return worsened

    def restart_timeline(self, at_ms: int, offset: int, config: EngineConfig) -> list[NodeUsage]:
        """Go back to an earlier time, with the GPUs' health and the open findings."""
        usage = self.close_last_usage(offset, config)
        from_ms, to_ms = at_ms, self.at_ms or 0
        if self.booked_before_ms <= at_ms:
            from_ms = max(at_ms, self.booked_from_ms or self.steady_since_ms)
        if self.booked_ahead:
            from_ms, to_ms = min(from_ms, self.booked_ahead[0]), max(to_ms, self.booked_ahead[1])
        self.booked_ahead = (from_ms, to_ms) if from_ms < to_ms else None
        self.booked_before_ms = at_ms
        self.at_ms = self.unclaimed_since_ms = self.unanswered_since_ms = None
        for gpu in self.gpus.values():
            gpu.restart_timeline(at_ms)
        self.findings.restart_timeline(at_ms)
        return usage

    def _holder_lookup(self) -> HolderLookup:
        facts = self.facts()
        return HolderLookup(self.name, facts.holders if facts else ())

    def _add_rows(self, rows: list[HoldingUsage]) -> None:
        self.closed_rows += tuple(rows)

    def _span_is_over(self, at_ms: int) -> bool:
        into_span_ms = (at_ms - self.phase_ms) % USAGE_SPAN_MS
        return at_ms - into_span_ms > self.usage_from_ms

    def _drop_former_gpus(self, lists_all: bool, context: SampleContext) -> None:
        """If every GPU is new, and they took the places of the old ones, it is another machine."""
        former = [gpu for gpu in self.gpus.values() if gpu.at_ms != context.at_ms]
        places = {gpu.index for gpu in former if gpu.index is not None}
        if lists_all or not former or places.issuperset(context.new_indexes):
            for gpu in former:
                self._drop(gpu, context.config)
            self.most_gpus, context.changed = 0, True

    def _handle_unanswered(self, sample: NodeSample, span_ms: int, context: SampleContext) -> None:
        any_answers = any(map(answers, sample.gpus))
        if any_answers or not any(reading.unresponsive for reading in sample.gpus):
            self.unanswered_since_ms = None
        elif self.unanswered_since_ms is None or not span_ms:
            self.unanswered_since_ms = context.at_ms
        # If none answers, it is the driver or the source that is down.
        siblings.count_unanswered(self.gpus, sample, span_ms if any_answers else 0, context)

    def _resized_to(self, listed: int) -> bool:
        """Whether the node is meant to have only so many GPUs.

        Slurm's count is configured. Kubernetes counts what it finds, so a lost GPU lowers it too.
        """
        facts = self.facts()
        return facts is not None and facts.scheduler == "slurm" and facts.physical_gpus == listed

    def _handle_missing_gpus(
        self, listed: int, lists_all: bool, span_ms: int, context: SampleContext
    ) -> None:
        config = context.config
        for gpu in [gpu for gpu in self.gpus.values() if gpu.at_ms != context.at_ms]:
            index_reused = gpu.index is not None and gpu.index in context.new_indexes
            replaced = (lists_all or index_reused) and listed >= self.most_gpus
            if replaced or len(self.gpus) > 2 * GPUS_PER_NODE_MAX:
                self._drop(gpu, config)
                context.changed = True
            elif lists_all and listed and gpu.health.state != "CRIT" and self._resized_to(listed):
                self._drop(gpu, config)
                self.most_gpus, context.reprice = listed, True
            elif lists_all or self._holder_remains(gpu, context.at_ms):
                gpu.observe(GpuSample(uuid=gpu.uuid), context)
                # With no GPU listed at all it is the driver that is down, as during a reboot.
                gpu.absent_ms = gpu.absent_ms + span_ms if listed and span_ms else 0
                overdue = gpu.absent_ms >= max(ms(config.rules.health.gone_seconds), 1)
                if overdue and GONE not in gpu.health.codes:
                    gpu.health.add(GONE, context.at_ms)
                    context.changed = True
            else:
                context.changed |= gpu.at_ms == self.at_ms
                gpu.end_holdings(context)
                if context.at_ms - gpu.at_ms > self.retention_ms(gpu, config):
                    self._drop(gpu, config)
                    context.changed = True

    def _holder_remains(self, missing: Gpu, at_ms: int) -> bool:
        """Whether a missing GPU's pod or job keeps its other GPUs. It cannot give back only one.

        An exporter that lists only allocated GPUs still lists all of those.
        """
        if self.source not in ("dcgm-exporter", "exporter", PROMETHEUS_SOURCE):
            return False
        holders = {
            holding.holder
            for device in missing.devices
            for holding in device.holdings
            if holding.holder.kind in ("pod", "job")
        }
        others = [
            holding.since_ms
            for gpu in self.gpus.values()
            if gpu.at_ms == at_ms and not gpu.absent_ms
            for device in gpu.devices
            for holding in device.holdings
            if holding.holder in holders
        ]
        # If it has gained a GPU since, it is a new pod of the same name.
        return bool(others) and max(others) <= missing.at_ms - missing.absent_ms

    @staticmethod
    def retention_ms(gpu: Gpu, config: EngineConfig) -> int:
        """Return how long a GPU is remembered after its last sample."""
        latched = gpu.health.state == "CRIT"
        return ms(config.rules.forget_faults_seconds if latched else config.rules.forget_seconds)

    def _drop(self, gpu: Gpu, config: EngineConfig) -> None:
        gpu_usage, rows = self.gpus.pop(gpu.uuid).close_account()
        self._add_rows(rows + gpu.settle_unused(None, config))
        if any(row.uuid == gpu.uuid for row in self.closed_rows):
            self.closed_gpus += (gpu_usage,)

    def update_facts(self, facts: NodeFacts, config: EngineConfig) -> bool:
        """Take in facts. Return whether they differ from the last."""
        before = self.facts()
        if before is not None and msgspec.structs.replace(facts, at_ms=before.at_ms) == before:
            return False
        self.packed_facts = zlib.compress(msgspec.msgpack.encode(facts), 1)
        if not facts.removed:
            self._reprice(facts)
            lookup = HolderLookup(self.name, facts.holders)
            for gpu, device in self.devices():
                device_holders.note_facts(device, facts, config.grace_ms)
                if reported := device.reported:
                    # A missing GPU has no samples, so only facts can show that its holder ended.
                    reported = tuple(filter(lookup.knows, reported)) if gpu.absent_ms else reported
                    self._add_rows(device.set_holders(gpu.uuid, reported, lookup, config))
        return True

    def note_outcome(self, outcome: JobOutcome, config: EngineConfig) -> None:
        if not self.gpus:
            self.early_outcomes = (*self.early_outcomes, outcome)[-GPUS_PER_NODE_MAX:]
        facts = self.facts()
        for _, device in self.devices():
            device_holders.note_outcome(device, outcome, facts, config.grace_ms)

    def _reprice(self, facts: NodeFacts | None) -> None:
        usd = None
        if facts is not None and facts.price_usd_per_hour is not None:
            usd = facts.price_usd_per_hour / max(facts.physical_gpus or 0, self.most_gpus, 1)
        for gpu in self.gpus.values():
            gpu.set_price(usd)

    def acknowledge(self, uuid: str, config: EngineConfig) -> None:
        for gpu in [gpu for gpu in self.gpus.values() if uuid in ("", gpu.uuid)]:
            if GONE in gpu.health.codes:
                self._drop(gpu, config)
            else:
                gpu.health.acknowledge(gpu.at_ms)
                gpu.unanswered_ms = None

    def apply_config(self, config: EngineConfig) -> None:
        """Apply the current rules, which may have changed since the checkpoint was written."""
        for entry in self.findings.entries.values():
            entry.finding.remedy = worst_remedy(entry.finding.health_codes)
        for gpu in self.gpus.values():
            gpu.model, gpu.health.counters = shared(gpu.model), shared(gpu.health.counters)
            gpu.health.set_limit(gpu.model, config)
            for device in gpu.devices:
                device.reported = shared(device.reported)
                device.choose_thresholds(config)

    def close_last_usage(self, offset: int, config: EngineConfig) -> list[NodeUsage]:
        """Close the span when no sample will follow."""
        self._settle_unused(None, config)
        if self.closed_rows and self.at_ms is not None:
            # A span that has only just begun gets a millisecond, so that it can carry its rows.
            return self._close_usage_at(max(self.at_ms, self.usage_from_ms + 1), offset)
        return self.close_usage(offset)

    def close_usage(self, offset: int) -> list[NodeUsage]:
        """Close the span at the latest sample, if any time has passed in it."""
        if self.at_ms is None or self.at_ms <= self.usage_from_ms:
            return []
        return self._close_usage_at(self.at_ms, offset)

    def _close_usage_at(self, to_ms: int, offset: int) -> list[NodeUsage]:
        gpu_usages = {closed.uuid: closed for closed in self.closed_gpus}
        rows = list(self.closed_rows)
        for gpu in self.gpus.values():
            gpu_usage, own_rows = gpu.close_account()
            rows += own_rows
            if gpu.at_ms >= self.usage_from_ms:
                gpu_usages[gpu.uuid] = gpu_usage
        from_ms, self.usage_from_ms = self.usage_from_ms, to_ms
        self.closed_rows = self.closed_gpus = ()
        if self.booked_ahead and from_ms < self.booked_ahead[1] and to_ms > self.booked_ahead[0]:
            return []
        record = NodeUsage(
            cluster=self.cluster,
            node=self.name,
            from_ms=from_ms,
            to_ms=to_ms,
            offset=offset,
            source=self.source,
            gpus=tuple(gpu_usages.values()),
            holdings=tuple(rows),
        )
        return [record] if rows else []
