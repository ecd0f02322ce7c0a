"""The sampling loop: one for this node, or one for each node that is read over SSH.

agent = NodeAgent(cluster, settings.agent, settings.sources, settings.prices, publish, registry)
if reason := await agent.why_no_gpus():  # Optional.
    await agent.close()
    raise UserError(reason)
await agent.run()
"""

import asyncio
import logging
import resource
import time
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuwarden_agent.node.sampler import Sampler
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.settings import AgentSettings
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_common.errors import SourceUnavailable, UserError
from gpuwarden_common.shell import LocalShell, Shell
from gpuwarden_common.slurm.hostlist import expand
from gpuwarden_common.ssh import SshShell
from gpuwarden_schemas import NodeSample

log = logging.getLogger(__name__)

# Each node takes a few ssh processes on this machine.
SSH_NODES_MAX = 1000
NVML_LOST_SECONDS = 30
# The kubelet delays restarts more and more, unless a container has run for this long.
NEVER_SAMPLED_SECONDS = 600


class NodeAgent:
    def __init__(
        self,
        cluster: str,
        settings: AgentSettings,
        sources: SourceSettings,
        prices: PriceSettings,
        publish: Callable[[NodeSample], None],
        registry: CollectorRegistry,
    ) -> None:
        price_file = PriceFile(prices)
        self.samplers = [
            Sampler(cluster, shell, settings, sources, price_file) for shell in shells(settings)
        ]
        self._interval_seconds = settings.interval_seconds
        self._publish = publish
        self._is_local = not settings.ssh_nodes
        self._waits_for_nvml = "nvml" in sources.use and self._is_local
        self._started_at = time.monotonic()
        self._nvml_read_at: float | None = None
        attempts = Counter(
            "gpuwarden_agent_samples",
            "Attempts to read a node's GPUs, by `result`: `ok` or `failed`.",
            ["result"],
            registry=registry,
        )
        self._sampled, self._failed = attempts.labels("ok"), attempts.labels("failed")
        Gauge(
            "gpuwarden_agent_unreadable_nodes",
            "Nodes whose GPUs could not be read at the last attempt.",
            registry=registry,
        ).set_function(lambda: sum(bool(sampler.problem_log.reason) for sampler in self.samplers))
        Gauge(
            "gpuwarden_agent_unmapped_devices",
            "Devices whose holders were unavailable in their last sample.",
            registry=registry,
        ).set_function(self._unmapped_devices)

    def not_ready(self) -> str | None:
        """Over SSH, one working node is enough: a dead node is a finding, not our failure."""
        if any(sampler.last and not sampler.problem_log.reason for sampler in self.samplers):
            return None
        reasons = (sampler.problem_log.reason for sampler in self.samplers)
        return next(filter(None, reasons), "Taking the first sample.")

    def needs_restart(self) -> str | None:
        """A container gets the driver's library and devices only as it starts."""
        now = time.monotonic()
        if self._nvml_read_at is not None:
            if now - self._nvml_read_at > max(NVML_LOST_SECONDS, 3 * self._interval_seconds):
                return "NVML has stopped working. In a container, a restart may bring it back."
        elif (
            self._waits_for_nvml
            and not self.samplers[0].last
            and now - self._started_at > NEVER_SAMPLED_SECONDS
        ):
            return "No GPU source has worked yet. In a container, a restart may bring NVML."
        return None

    async def why_no_gpus(self) -> str | None:
        """Return None as soon as any node shows a GPU, or else the first reason. Sends nothing."""

        async def reason(sampler: Sampler) -> str | None:
            try:
                sample = await sampler.sample()
            except SourceUnavailable as error:
                return str(error)
            return None if sample.gpus else f"{sample.source} lists no GPU on {sample.node}."

        tasks = [asyncio.create_task(reason(sampler)) for sampler in self.samplers]
        try:
            for task in asyncio.as_completed(tasks):
                if await task is None:
                    return None
            return tasks[0].result()
        finally:
            for pending in tasks:
                pending.cancel()
            await asyncio.wait(tasks)

    async def run(self) -> None:
        """Sample until cancelled, and then close."""
        try:
            async with asyncio.TaskGroup() as group:
                for position, sampler in enumerate(self.samplers):
                    delay = self._interval_seconds * position / len(self.samplers)
                    group.create_task(self._keep_sampling(sampler, delay))
                    if self._is_local:
                        group.create_task(self._keep_sending_xids(sampler))
        finally:
            await self.close()

    async def close(self) -> None:
        await asyncio.gather(*(sampler.close() for sampler in self.samplers))

    async def _keep_sampling(self, sampler: Sampler, delay_seconds: float) -> None:
        if sampler.last:  # `why_no_gpus` took it, and no later sample repeats its XIDs.
            self._publish(sampler.last)
        due = time.monotonic() + delay_seconds
        while True:
            await asyncio.sleep(due - time.monotonic())
            await self._sample(sampler)
            # Slow readings do not shift the schedule, and missed samples are skipped.
            missed = max(time.monotonic() - due, 0) // self._interval_seconds
            due += max(missed, 1) * self._interval_seconds

    async def _keep_sending_xids(self, sampler: Sampler) -> None:
        while True:
            self._publish(await sampler.xid_sample())

    async def _sample(self, sampler: Sampler) -> None:
        try:
            sample = await sampler.sample()
        except SourceUnavailable as error:
            self._failed.inc()
            sampler.problem_log.report(f"{sampler.node}: {error}")
        except Exception as error:
            # What one node prints must not stop the sampling of the others.
            if len(self.samplers) == 1:
                raise
            self._failed.inc()
            log.debug("Sampling %s failed", sampler.node, exc_info=True)
            sampler.problem_log.report(
                f"{sampler.node}: sampling failed with {error!r}. Report this as a bug."
            )
        else:
            self._sampled.inc()
            if "nvml" in sample.source.split("+"):
                self._nvml_read_at = time.monotonic()
            sampler.problem_log.clear()
            self._publish(sample)

    def _unmapped_devices(self) -> int:
        gpus = (gpu for sampler in self.samplers if sampler.last for gpu in sampler.last.gpus)
        return sum(load.holders is None for gpu in gpus for load in gpu.instances or (gpu,))


def shells(settings: AgentSettings) -> list[Shell]:
    """Return a shell for each node to sample, or raise UserError."""
    if not settings.ssh_nodes:
        if settings.ssh_user:
            raise UserError("An SSH user is given without nodes. Name them with --nodes.")
        return [LocalShell()]
    try:
        names = expand(settings.ssh_nodes)
        if not names:
            raise ValueError("it names none")
    except ValueError as error:
        raise UserError(
            f"{settings.ssh_nodes[:100]!r} is not a list of nodes: {error}. "
            "Write it like 'node[51-53],big1'."
        ) from None
    if len(names) > SSH_NODES_MAX:
        raise UserError(
            f"{len(names):,} nodes are too many for SSH, which takes {SSH_NODES_MAX:,}. Run an "
            "agent on each node, or share them among several agents."
        )
    # The usual soft limit of 1,024 open files is spent on about a hundred nodes' pipes.
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return [SshShell(name, settings.ssh_user) for name in names]
