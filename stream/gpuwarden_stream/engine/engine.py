"""The engine for one ordered input. The same messages always give the same results."""

from dataclasses import dataclass
from itertools import islice

from gpuwarden_common.limits import PROMETHEUS_SOURCE
from gpuwarden_common.signs import ends_minute, phase_ms
from gpuwarden_schemas import (
    Acknowledgement,
    Finding,
    JobOutcome,
    NodeFacts,
    NodeSample,
    NodeState,
    NodeUsage,
    Telemetry,
    Tick,
    Usage,
)
from gpuwarden_stream.engine.agent_tracker import (
    GAP_INTERVALS,
    SET_BACK_FROM_MS,
    SKEW_TOLERATED_MS,
    AgentTracker,
)
from gpuwarden_stream.engine.conditions import conditions
from gpuwarden_stream.engine.config import EngineConfig, ms
from gpuwarden_stream.engine.node import Node
from gpuwarden_stream.engine.open_findings import OpenFindings
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.engine.stored import Stored, shared
from gpuwarden_stream.engine.views import node_state

_TICK_MS_MAX = 60_000
UNSTAGGERED_NODES_MAX = 50
"""Beyond this many nodes, evaluation is staggered over the minute, so it does not delay pages."""


class Memory(Stored):
    """All that the engine knows. `clock_ms` is the elapsed time that ticks have counted."""

    next_offset: int = 0
    clock_ms: int = 0
    last_tick_at_ms: int | None = None
    nodes: dict[str, Node] = {}


@dataclass
class Outputs:
    """What changed since the last drain, with only the latest of each state and finding.

    A forgotten node's last state comes first, and then its key in `forgotten`.
    """

    findings: list[Finding]
    states: list[NodeState]
    forgotten: list[str]
    usage: list[Usage]


class Engine:
    def __init__(self, rules: Rules, memory: Memory | None = None) -> None:
        self.memory = memory or Memory()
        self.dropped_samples = 0
        """How many samples this process has left out because of their time."""
        self.has_news = False
        """Whether the next drain has more than routine state and findings that can wait."""
        self._config = EngineConfig(rules)
        self._changed: dict[str, Node] = {}
        self._findings: dict[str, Finding] = {}
        self._usage: list[NodeUsage] = []
        self._outcomes: list[JobOutcome] = []
        for node in self.memory.nodes.values():
            node.apply_config(self._config)

    def feed(self, message: Telemetry, offset: int, broker_ms: int | None = None) -> None:
        """Take in a message. `broker_ms` is when Kafka stored it, and reveals clock skew."""
        if offset < self.memory.next_offset:
            return
        self.memory.next_offset = offset + 1
        if isinstance(message, NodeSample) and message.source_problem is not None:
            self._keep_alive(message.key, message.source_problem)
        elif isinstance(message, NodeSample):
            self._observe(message, broker_ms)
        elif isinstance(message, Tick):
            self._tick(broker_ms or message.at_ms, message.interval_ms)
        elif isinstance(message, NodeFacts):
            self._update_facts(message, broker_ms or message.at_ms)
        elif isinstance(message, Acknowledgement):
            self._acknowledge(message)
        else:
            self._outcomes.append(message)
            if (node := self.memory.nodes.get(message.key)) is not None:
                node.note_outcome(message, self._config)

    @property
    def changed_nodes(self) -> int:
        """How many states the next drain has."""
        return len(self._changed)

    def drain(self, states_max: int | None = None) -> Outputs:
        """Return what changed. States beyond `states_max` are left for the next drain."""
        changed = {key: self._changed.pop(key) for key in list(islice(self._changed, states_max))}
        findings, self._findings, self.has_news = self._findings, {}, False
        rules = self._config.rules
        return Outputs(
            findings=list(findings.values()),
            states=[node_state(node, self._offset, rules) for node in changed.values()],
            forgotten=[key for key in changed if key not in self.memory.nodes],
            usage=self.drain_usage(),
        )

    def drain_usage(self) -> list[Usage]:
        """Return usage alone, for a driver that is catching up and holds back the rest."""
        usage: list[Usage] = [*self._usage, *self._outcomes]
        self._usage, self._outcomes = [], []
        return usage

    def republish(self) -> None:
        """Include every state and open finding in the next drain."""
        for key, node in self.memory.nodes.items():
            self._republish(key, node)

    def finish(self) -> None:
        """Account for everything up to the last sample, at the end of a recording."""
        for key, node in self.memory.nodes.items():
            if not node.silent:
                for gpu, device in node.devices():
                    frozen = gpu.frozen(self._config)
                    device.evaluate(self._config, node.phase_ms, gpu.limit_watts, frozen=frozen)
                node.findings.mark_outdated()
                self._update_findings(key, node)
            self._usage += node.close_last_usage(self._offset, self._config)

    @property
    def _offset(self) -> int:
        return self.memory.next_offset - 1

    def _node(self, message: NodeSample | NodeFacts, key: str, at_ms: int) -> Node:
        if (node := self.memory.nodes.get(key)) is None:
            node = Node(
                shared(message.cluster), message.node, at_ms, self.memory.clock_ms, OpenFindings()
            )
            if len(self.memory.nodes) >= UNSTAGGERED_NODES_MAX:
                node.phase_ms = phase_ms(key)
            self.memory.nodes[key] = node
        return node

    def _observe(self, sample: NodeSample, broker_ms: int | None) -> None:
        key = sample.key
        sent_at_ms = sample.sent_at_ms or sample.at_ms
        node = self._node(sample, key, min(sample.at_ms, broker_ms or sent_at_ms))
        if (agent := node.agent) is None:
            agent = node.agent = AgentTracker(sample.agent_id)
        skew_ms = agent.skew_ms
        if (at_ms := agent.corrected_time(sample, broker_ms, node.at_ms)) is None:
            return
        if sample.at_ms > sent_at_ms + SKEW_TOLERATED_MS:
            # It waited in the agent's buffer while a fast clock was corrected.
            self._drop(key, node, agent, sample, at_ms)
            return
        if node.at_ms is not None and at_ms <= node.at_ms:
            if not self._lies_in_future(node.at_ms, at_ms, broker_ms):
                self._drop(key, node, agent, sample, at_ms)
                return
            agent.note_trouble(at_ms, set_back_ms=node.at_ms - at_ms)
            self._usage += node.restart_timeline(at_ms, self._offset, self._config)
        agent.is_live = sample.sent_at_ms is not None
        # An agent sends its batch as its own minute ends, and state must not wait for the next.
        if sample.hold_ms and ends_minute(key, (node.at_ms or 0) + agent.skew_ms, sample.at_ms):
            self._changed[key] = node
        seen = node.observe(sample, at_ms, self._offset, self._config, self._usage)
        was_silent, node.silent, node.heard_ms = node.silent, False, self.memory.clock_ms
        self._set_catching_up(key, node, sample.catching_up)
        if node.source_problem and sample.source != PROMETHEUS_SOURCE:
            node.source_problem, seen.changed = "", True
        grace_over = node.findings.due_ms is not None and at_ms >= node.findings.due_ms
        if seen.changed or was_silent or skew_ms != agent.skew_ms:
            self._update_findings(key, node)
        elif seen.due or grace_over:
            self._record(key, node, self._reconcile(node), is_news=False)

    def _keep_alive(self, key: str, problem: str) -> None:
        """Prometheus is late, which says nothing about the node."""
        node = self.memory.nodes.get(key)
        if node is None or node.source != PROMETHEUS_SOURCE:
            return
        if problem or not node.silent:
            node.heard_ms = self.memory.clock_ms
        if problem != node.source_problem:
            node.source_problem = problem
            self._update_findings(key, node)

    def _set_catching_up(self, key: str, node: Node, catching_up: bool) -> None:
        was_catching_up, node.catching_up = node.catching_up, catching_up
        if was_catching_up and not catching_up:
            self._update_findings(key, node)
            self._republish(key, node)

    def _republish(self, key: str, node: Node) -> None:
        self._record(key, node, [entry.finding for entry in node.findings.entries.values()])

    def _lies_in_future(self, timeline_ms: int, at_ms: int, broker_ms: int | None) -> bool:
        """Whether a node's latest time is well ahead of the broker's clock, or else the ticks'."""
        if broker_ms is not None:
            return timeline_ms > broker_ms + SET_BACK_FROM_MS
        # Ticks may have been missing for a while, so the sample must agree with them.
        tick_ms = self.memory.last_tick_at_ms
        if tick_ms is None or abs(at_ms - tick_ms) > SKEW_TOLERATED_MS:
            return False
        return timeline_ms > tick_ms + SET_BACK_FROM_MS

    def _drop(
        self, key: str, node: Node, agent: AgentTracker, sample: NodeSample, at_ms: int
    ) -> None:
        """Leave a sample out of windows and costs. It may still show a fault."""
        if sample.at_ms in agent.fault_samples:
            return
        now_ms = self._now(node)
        # A backfill beside a live agent is about the past, and must not page anybody now.
        is_backfill = agent.is_live and sample.sent_at_ms is None
        if worsened := not is_backfill and node.worsen(sample, at_ms, now_ms, self._config):
            agent.remember_fault(sample)
        elif at_ms == node.at_ms:
            return
        self.dropped_samples += 1
        # A sample from within the observed time may be a repeat, which must change nothing. And a
        # slow clock gets a finding of its own once it is confirmed.
        is_no_repeat = not node.first_heard_at_ms <= at_ms <= (node.at_ms or 0)
        if worsened or (is_no_repeat and agent.behind_since_ms is None):
            agent.note_trouble(now_ms, dropped=1)
            self._update_findings(key, node, changed=worsened)

    def _update_facts(self, facts: NodeFacts, at_ms: int) -> None:
        key = facts.key
        if facts.removed and key not in self.memory.nodes:
            return
        node = self._node(facts, key, at_ms)
        node.facts_heard_ms = self.memory.clock_ms
        if not node.update_facts(facts, self._config):
            return
        if facts.removed:
            self._usage += node.close_last_usage(self._offset, self._config)
            node.silent, node.gpus, node.most_gpus = True, {}, 0
        self._update_findings(key, node)

    def _acknowledge(self, command: Acknowledgement) -> None:
        if (node := self.memory.nodes.get(command.key)) is not None:
            node.acknowledge(command.uuid, self._config)
            node.findings.note_acknowledgement(command.uuid, command.by)
            self._update_findings(command.key, node)

    def _tick(self, at_ms: int, interval_ms: int) -> None:
        memory = self.memory
        if memory.last_tick_at_ms is not None:
            memory.clock_ms += min(max(at_ms - memory.last_tick_at_ms, 0), 2 * interval_ms)
        memory.last_tick_at_ms = at_ms
        # A sample is dated by the tick before it, so it may be one tick younger than it looks.
        sure_ms = memory.clock_ms - min(interval_ms, _TICK_MS_MAX)
        silent_ms = self._config.silent_ms
        horizon_ms = sure_ms - silent_ms
        for key, node in [item for item in memory.nodes.items() if item[1].heard_ms <= horizon_ms]:
            # An outage may have begun just before the agent's next batch was due.
            late_ms = sure_ms - node.heard_ms - node.hold_ms
            if late_ms >= silent_ms and late_ms > GAP_INTERVALS * node.interval_ms:
                self._handle_silence(key, node)

    def _handle_silence(self, key: str, node: Node) -> None:
        config, clock_ms = self._config, self.memory.clock_ms
        silent_for_ms = clock_ms - node.heard_ms
        changed, node.silent = not node.silent, True
        if changed:
            self._usage += node.close_last_usage(self._offset, config)
        node.source_problem = ""
        self._set_catching_up(key, node, False)
        for gpu in [g for g in node.gpus.values() if silent_for_ms >= node.retention_ms(g, config)]:
            del node.gpus[gpu.uuid]
            changed = True
        # While the scheduler still lists the node, its silence stays a finding.
        heard_ms = max(node.heard_ms, node.facts_heard_ms or 0)
        if not node.gpus and clock_ms - heard_ms >= ms(config.rules.forget_seconds):
            del self.memory.nodes[key]
            ended = node.findings.reconcile((), self._now(node), self._offset, allow_grace=False)
            self._record(key, node, ended)
        else:
            self._update_findings(key, node, changed=changed)

    def _now(self, node: Node) -> int:
        """Return the time of the latest sample, plus the time since then if the node is silent."""
        at_ms = node.first_heard_at_ms if node.at_ms is None else node.at_ms
        return at_ms + self.memory.clock_ms - node.heard_ms if node.silent else at_ms

    def _update_findings(self, key: str, node: Node, *, changed: bool = True) -> None:
        if (findings := self._reconcile(node)) or changed:
            self._record(key, node, findings)

    def _reconcile(self, node: Node) -> list[Finding]:
        now_ms = self._now(node)
        if (
            node.silent
            or node.at_ms is None
            or any(device.holdings for _, device in node.devices())
        ):
            node.unclaimed_since_ms = None
        elif node.unclaimed_since_ms is None:
            node.unclaimed_since_ms = now_ms
        current = conditions(node, now_ms, self.memory.clock_ms, self._config)
        return node.findings.reconcile(current, now_ms, self._offset, allow_grace=not node.silent)

    def _record(self, key: str, node: Node, findings: list[Finding], is_news: bool = True) -> None:
        self._changed[key] = node
        self.has_news |= is_news
        for finding in findings:
            # What is open in the past may have ended since, and must page nobody.
            if not (node.catching_up and finding.resolved_at_ms is None and finding.node):
                self._findings[finding.id] = finding
