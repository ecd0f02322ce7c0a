"""Samples one node, here or over SSH."""

import logging
import time
import uuid

from msgspec.structs import replace

from gpuwarden_agent.holders.finder import HolderFinder
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.settings import AgentSettings
from gpuwarden_agent.sources.choose import SourceChooser
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_agent.sources.xids import XIDS_MAX
from gpuwarden_common import clock
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.shell import Shell
from gpuwarden_common.text import counted
from gpuwarden_schemas import GpuSample, NodeSample

log = logging.getLogger(__name__)

_AGENT_ID = uuid.uuid4().hex[:12]
_CURRENT_FOR_INTERVALS = 2


class Sampler:
    """Owns the node's shell, source and holders. The caller of `sample` updates `problem_log`."""

    def __init__(
        self,
        cluster: str,
        shell: Shell,
        settings: AgentSettings,
        sources: SourceSettings,
        prices: PriceFile,
    ) -> None:
        self.node = shell.host or settings.node_name
        self.holders = HolderFinder.for_node(self.node, shell, settings.kubelet_socket)
        self.problem_log = ProblemLog(log, over=f"{self.node}: the GPUs can be read again")
        self.last: NodeSample | None = None
        self._current_until = 0.0
        self._early_xids: dict[str, tuple[int, ...]] = {}
        self._cluster = cluster
        self._shell = shell
        self._interval_ms = round(settings.interval_seconds * 1000)
        self._source = SourceChooser(sources, settings.interval_seconds, shell)
        self._prices = prices
        self._described: set[str] = set()
        self._slow_log = ProblemLog(log)

    async def sample(self) -> NodeSample:
        """Return the node's GPUs with their holders and prices, or raise SourceUnavailable."""
        started = time.monotonic()
        reading = await self._source.read()
        sample = NodeSample(
            cluster=self._cluster,
            node=self.node,
            at_ms=clock.now_ms(),
            interval_ms=self._real_interval_ms(reading.source, time.monotonic() - started),
            source=reading.source,
            gpus=await self.holders.with_holders(reading),
            agent_id=_AGENT_ID,
            lists_all_gpus=reading.lists_all_gpus,
        )
        self._describe(sample)
        self._repeat_xids_after_reset(sample)
        if self.last and 0 <= self.last.at_ms - sample.at_ms < self._interval_ms:
            sample.at_ms = self.last.at_ms + 1  # Samples for XIDs have taken these milliseconds.
        self.last = self._prices.priced(sample)
        self._current_until = time.monotonic() + _CURRENT_FOR_INTERVALS * sample.interval_ms / 1000
        return self.last

    async def xid_sample(self) -> NodeSample:
        """Wait for a new XID, and return it in a copy of the last sample.

        A fresh read could hang on the faulty GPU. The copy is dated one millisecond after the last
        sample, so its readings weigh nothing in a mean, and nobody takes them for newer ones.
        """
        gpus = await self._source.wait_for_xids(self._current_gpus)
        assert self.last
        for gpu in gpus:
            self._early_xids[gpu.uuid] = (*self._early_xids.get(gpu.uuid, ()), *gpu.xids)
        self.last = replace(self.last, at_ms=self.last.at_ms + 1, gpus=gpus)
        return self.last

    async def close(self) -> None:
        await self.holders.close()
        await self._source.close()
        await self._shell.close()

    def _repeat_xids_after_reset(self, sample: NodeSample) -> None:
        """An XID that was sent ahead may have followed the reset, which must not clear it."""
        early, self._early_xids = self._early_xids, {}
        before = {gpu.uuid: gpu for gpu in self.last.gpus} if self.last and early else {}
        for gpu in sample.gpus:
            if early.get(gpu.uuid) and any(map(_fell, _counts(before[gpu.uuid]), _counts(gpu))):
                gpu.xids = tuple(dict.fromkeys((*early[gpu.uuid], *gpu.xids)))[:XIDS_MAX]

    def _current_gpus(self) -> tuple[GpuSample, ...]:
        """A node that cannot be read must stay silent, so its XIDs wait for its next reading."""
        return self.last.gpus if self.last and time.monotonic() < self._current_until else ()

    def _real_interval_ms(self, source: str, read_seconds: float) -> int:
        """A slow source sets the pace. At the set interval, each sample would follow a gap."""
        if self.last is None or read_seconds * 1000 <= self._interval_ms:
            return self._interval_ms
        self._slow_log.report(
            f"{self.node}: {source} took {read_seconds:.1f} s to answer, so samples come less "
            "often than agent.interval_seconds asks.",
            key="slow",
        )
        return round(read_seconds * 1000)

    def _describe(self, sample: NodeSample) -> None:
        methods = ", ".join(self.holders.methods) or "nothing; `gpuwarden doctor` says why"
        how = f"through {sample.source}, with holders from {methods}"
        if how not in self._described:
            self._described.add(how)
            log.info("%s: reading %s %s", self.node, counted(len(sample.gpus), "GPU"), how)


def _counts(gpu: GpuSample) -> tuple[int | None, ...]:
    """Return the counters that a reset sets back."""
    return gpu.energy_millijoules, gpu.counters.ecc_uncorrected_volatile if gpu.counters else None


def _fell(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after < before
