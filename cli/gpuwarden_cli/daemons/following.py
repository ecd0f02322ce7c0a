"""Feeds what a Prometheus has to the embedded engine, for `run --prometheus`."""

import asyncio
from contextlib import suppress

from gpuwarden_agent.prometheus.follower import Follower, Page
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.embedded import EmbeddedEngine
from gpuwarden_cli.daemons.past_owners import read_past_facts, with_past
from gpuwarden_cli.daemons.schedulers import Watcher
from gpuwarden_schemas import Demand, JobOutcome, NodeFacts, Telemetry, Tick
from gpuwarden_sinks.fleet.view import Fleet

_WATCHER_WAIT_SECONDS = 30
_SAMPLES_PER_TURN = 100


class Following:
    """Feeds the engine, and ticks by the samples' time, which stands still without Prometheus."""

    def __init__(
        self, settings: Settings, follower: Follower, engine: EmbeddedEngine, fleet: Fleet
    ) -> None:
        self._settings = settings
        self._follower = follower
        self._engine = engine
        self._fleet = fleet
        self._tick_ms = self._interval_ms = round(settings.stream.tick_seconds * 1000)
        self._has_kubernetes = False
        self._facts: dict[str, NodeFacts] = {}
        self._facts_due: set[str] = set()
        self._early_outcomes: list[JobOutcome] = []

    def publish_facts(self, message: Telemetry | Demand) -> None:
        """The scheduler is ahead of the samples, so some of its messages must wait for them."""
        if isinstance(message, JobOutcome):
            self._early_outcomes.append(message)
            return
        if isinstance(message, NodeFacts):
            self._facts[message.key] = message
            # A node that joined an hour ago must not count as silent for the time before that.
            if not (self._fleet.caught_up or message.key in self._engine.memory.nodes):
                self._facts_due.add(message.key)
                return
            if message.removed:
                del self._facts[message.key]
        self._engine.publish(message)

    async def run(self, watcher: Watcher | None) -> None:
        memory = self._engine.memory
        if memory.last_tick_at_ms is None:
            # With the same start after a crash, history knows the usage that it already has.
            self._tick(self._follower.first_start_ms())
            await self._engine.save()
        # The past gets the prices and owners that are known by the time it is read.
        with suppress(TimeoutError):
            async with asyncio.timeout(_WATCHER_WAIT_SECONDS):
                while watcher and watcher.not_ready():
                    await asyncio.sleep(0.1)
        await asyncio.sleep(2 * self._settings.cluster_agent.debounce_seconds if watcher else 0)
        self._has_kubernetes = bool(
            self._settings.kubernetes.configured and watcher and not watcher.not_ready()
        )
        last_ms = {key: node.at_ms for key, node in memory.nodes.items() if node.at_ms}
        async for page in self._follower.pages(memory.last_tick_at_ms or 0, last_ms):
            await self._feed(page)

    async def _feed(self, page: Page) -> None:
        past_facts = {}
        if past := [sample for sample in page.samples if sample.catching_up]:
            self._fleet.set_caught_up(False)
            if self._has_kubernetes:
                past_facts = await asyncio.to_thread(read_past_facts, self._settings, past)
        for count, sample in enumerate(page.samples, 1):
            if sample.source_problem is None:
                self._interval_ms = sample.interval_ms
                self._tick(sample.at_ms - 1)
                self._give_facts(sample.key, past_facts.get((sample.key, sample.at_ms)))
            self._engine.publish(sample)
            if count % _SAMPLES_PER_TURN == 0:
                await asyncio.sleep(0)
        self._tick(page.to_ms)
        if not page.catching_up:
            for key in self._facts_due & self._facts.keys():
                self._engine.publish(self._facts[key])
            self._facts_due.clear()
            self._fleet.set_caught_up(True)

    def _give_facts(self, key: str, past: NodeFacts | None) -> None:
        """Give the engine what is known of a node at the time of its next sample."""
        node, current = self._engine.memory.nodes.get(key), self._facts.get(key)
        if past and (facts := with_past(current, past, node.facts() if node else None)):
            self._facts_due.add(key)
            self._engine.publish(facts)
        elif current and node is None:
            self._engine.publish(current)

    def _tick(self, at_ms: int) -> None:
        if at_ms < (self._engine.memory.last_tick_at_ms or 0) + self._tick_ms:
            return
        outcomes = self._early_outcomes
        self._early_outcomes = [each for each in outcomes if each.ended_at_ms > at_ms]
        for outcome in outcomes:
            if outcome.ended_at_ms <= at_ms:
                self._engine.publish(outcome)
        # A tick counts for at most two intervals, so a gap in all series is one missed scrape.
        interval_ms = max(self._tick_ms, self._interval_ms // 2)
        self._engine.publish(Tick(at_ms=at_ms, interval_ms=interval_ms))
