"""One node: its GPUs, its facts and its usage span."""

import zlib
from collections.abc import Iterator

import msgspec

from gpuwarden_common.limits import GPUS_PER_NODE_MAX, USAGE_SPAN_MS
from gpuwarden_schemas import GpuSample, GpuUsage, HoldingUsage, NodeFacts, NodeSample, NodeUsage
from gpuwarden_stream.engine.causes import GONE
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.holdings import HolderLookup
from gpuwarden_stream.engine.open_findings import OpenFindings
from gpuwarden_stream.engine.sender import GAP_INTERVALS, Sender
from gpuwarden_stream.engine.stored import Stored, shared, written_often
from gpuwarden_stream.engine.tuning import Tuning, ms

_ROWS_PER_RECORD_MAX = 400

_FACTS = msgspec.msgpack.Decoder(NodeFacts)


@written_often
class Node(Stored):
    """`heard_ms` and `facts_heard_ms` are on the tick clock. All other times are the samples'."""

    cluster: str
    name: str
    first_heard_at_ms: int
    heard_ms: int
    book: OpenFindings
    sender: Sender | None = None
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
    closed_boards: tuple[GpuUsage, ...] = ()
    phase_ms: int = 0
    """How long after the clock's minute its slices and usage spans end."""

    def facts(self) -> NodeFacts | None:
        return _FACTS.decode(zlib.decompress(self.packed_facts)) if self.packed_facts else None

    def devices(self) -> Iterator[tuple[Gpu, Device]]:
        """Yield the devices of the latest sample, and those that are missing from it by a fault."""
        for gpu in self.gpus.values():
            if gpu.at_ms == self.at_ms or gpu.vitals.health == "CRIT":
                for device in gpu.devices:
                    yield gpu, device

    def observe(
        self, sample: NodeSample, at_ms: int, offset: int, tuning: Tuning, usage: list[NodeUsage]
    ) -> bool:
        """Take in a sample, adding closed spans to `usage`. Return whether state is due."""
        now = _Round(self, sample, at_ms, tuning)
        if sample.source != self.source:
            self.source, self.steady_since_ms, now.changed = shared(sample.source), at_ms, True
        span_ms = at_ms - (self.at_ms or 0)
        if self.at_ms is None or span_ms > now.gap_ms:
            span_ms, self.steady_since_ms = 0, at_ms
            if self.at_ms in (None, self.usage_from_ms) or self._span_is_over(at_ms):
                usage += self.close_usage(offset)
                self.usage_from_ms = at_ms
        now.steady_ms = at_ms - self.steady_since_ms
        gpus = self.gpus
        listed = 0
        for reading in sample.gpus:
            if (gpu := gpus.get(reading.uuid)) is None:
                gpu = gpus[reading.uuid] = Gpu.new(reading, at_ms, tuning)
                now.new_indexes += (reading.index,)
            elif gpu.at_ms == at_ms:
                continue
            gpu.observe(reading, now)
            gpu.absent_ms = 0
            listed += 1
        if listed > self.most_gpus:
            self.most_gpus, now.reprice = listed, True
        if listed < len(gpus):
            self._mind_the_absent(listed, sample.lists_all_gpus, span_ms, now)
        self.at_ms, self.interval_ms = at_ms, sample.interval_ms
        if now.reprice:
            self._reprice(self.facts())
        if self._span_is_over(at_ms) or len(self.closed_rows) > _ROWS_PER_RECORD_MAX:
            usage += self.close_usage(offset)
            now.changed = True
        return now.changed or now.reprice

    def _span_is_over(self, at_ms: int) -> bool:
        into_span_ms = (at_ms - self.phase_ms) % USAGE_SPAN_MS
        return at_ms - into_span_ms > self.usage_from_ms

    def _mind_the_absent(self, listed: int, lists_all: bool, span_ms: int, now: "_Round") -> None:
        tuning = now.tuning
        for gpu in [gpu for gpu in self.gpus.values() if gpu.at_ms != now.at_ms]:
            succeeded = gpu.index is not None and gpu.index in now.new_indexes
            replaced = (lists_all or succeeded) and listed >= self.most_gpus
            if replaced or len(self.gpus) > 2 * GPUS_PER_NODE_MAX:
                self._drop(gpu)
                now.changed = True
            elif lists_all:
                gpu.observe(GpuSample(uuid=gpu.uuid), now)
                # With no GPU listed at all it is the driver that is away, as during a reboot.
                gpu.absent_ms = gpu.absent_ms + span_ms if listed and span_ms else 0
                overdue = gpu.absent_ms >= max(ms(tuning.rules.health.gone_seconds), 1)
                if overdue and GONE not in gpu.vitals.codes:
                    gpu.vitals.mark_gone(now.at_ms)
                    now.changed = True
            else:
                now.changed |= gpu.at_ms == self.at_ms
                gpu.vacate(now)
                if now.at_ms - gpu.at_ms > self.patience_ms(gpu, tuning):
                    self._drop(gpu)
                    now.changed = True

    @staticmethod
    def patience_ms(gpu: Gpu, tuning: Tuning) -> int:
        """Return how long a GPU is remembered once it is no longer heard of."""
        latched = gpu.vitals.health == "CRIT"
        return ms(tuning.rules.forget_faults_seconds if latched else tuning.rules.forget_seconds)

    def _drop(self, gpu: Gpu) -> None:
        board, rows = self.gpus.pop(gpu.uuid).close_account()
        self.closed_rows += tuple(rows)
        if any(row.uuid == gpu.uuid for row in self.closed_rows):
            self.closed_boards += (board,)

    def learn(self, facts: NodeFacts, tuning: Tuning) -> bool:
        """Take in facts. Return whether they differ from the last."""
        before = self.facts()
        if before is not None and msgspec.structs.replace(facts, at_ms=before.at_ms) == before:
            return False
        self.packed_facts = zlib.compress(msgspec.msgpack.encode(facts), 1)
        if not facts.removed:
            self._reprice(facts)
            owners = HolderLookup(self.name, facts.holders)
            for gpu, device in self.devices():
                if named := device.named:
                    # No sample will ever tell that the holder of a vanished GPU has ended.
                    named = tuple(filter(owners.knows, named)) if gpu.absent_ms else named
                    rows = device.set_holders(gpu.uuid, named, owners, tuning)
                    self.closed_rows += tuple(rows)
        return True

    def _reprice(self, facts: NodeFacts | None) -> None:
        usd = None
        if facts is not None and facts.price_usd_per_hour is not None:
            usd = facts.price_usd_per_hour / max(facts.physical_gpus or 0, self.most_gpus, 1)
        for gpu in self.gpus.values():
            gpu.set_price(usd)

    def acknowledge(self, uuid: str) -> None:
        for gpu in [gpu for gpu in self.gpus.values() if uuid in ("", gpu.uuid)]:
            if GONE in gpu.vitals.codes:
                self._drop(gpu)
            else:
                gpu.vitals.acknowledge()

    def retune(self, tuning: Tuning) -> None:
        """Follow the rules in force, which may not be those of the checkpoint."""
        for gpu in self.gpus.values():
            gpu.model, gpu.vitals.counters = shared(gpu.model), shared(gpu.vitals.counters)
            gpu.vitals.set_limit(gpu.model, tuning)
            for device in gpu.devices:
                device.named = shared(device.named)
                device.choose_thresholds(tuning)

    def close_usage(self, offset: int) -> list[NodeUsage]:
        """Close the span at the latest sample, if any time has passed in it."""
        if self.at_ms is None or self.at_ms <= self.usage_from_ms:
            return []
        boards, rows = {board.uuid: board for board in self.closed_boards}, list(self.closed_rows)
        for gpu in self.gpus.values():
            board, own_rows = gpu.close_account()
            rows += own_rows
            if gpu.at_ms >= self.usage_from_ms:
                boards[gpu.uuid] = board
        from_ms, self.usage_from_ms = self.usage_from_ms, self.at_ms
        self.closed_rows = self.closed_boards = ()
        record = NodeUsage(
            cluster=self.cluster,
            node=self.name,
            from_ms=from_ms,
            to_ms=self.at_ms,
            offset=offset,
            source=self.source,
            gpus=tuple(boards.values()),
            holdings=tuple(rows),
        )
        return [record] if rows else []


class _Round:
    """See `gpu.Round`."""

    def __init__(self, node: Node, sample: NodeSample, at_ms: int, tuning: Tuning) -> None:
        self.tuning = tuning
        self.at_ms = at_ms
        self.gap_ms = GAP_INTERVALS * sample.interval_ms
        self.interval_ms = sample.interval_ms
        self.steady_ms = 0
        self.phase_ms = node.phase_ms
        self.new_indexes: tuple[int | None, ...] = ()
        self.changed = self.reprice = False
        self._node = node
        self._owners: HolderLookup | None = None

    def owners(self) -> HolderLookup:
        if self._owners is None:
            facts = self._node.facts()
            self._owners = HolderLookup(self._node.name, facts.holders if facts else ())
        return self._owners

    def keep(self, usage: list[HoldingUsage]) -> None:
        self._node.closed_rows += tuple(usage)
