"""The condition for each kind of finding."""

from collections.abc import Iterator
from functools import partial

from gpuwarden_schemas import Health, NodeFacts, Severity
from gpuwarden_stream.engine.config import EngineConfig, ms
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.node import Node
from gpuwarden_stream.engine.open_findings import Condition, Describe
from gpuwarden_stream.engine.summaries import Describer

FACTS_TRUSTED_MS = 900_000
"""Facts are repeated every few minutes. Older ones no longer show that a node should be up."""

_HEALTH_SEVERITY: dict[Health, Severity] = {"WARN": "notice", "HOT": "warning", "CRIT": "critical"}


def conditions(node: Node, now_ms: int, clock_ms: int, config: EngineConfig) -> Iterator[Condition]:
    """Yield every condition that is true of a node now."""
    describer = Describer(node, now_ms)
    for gpu in node.gpus.values():
        if gpu.health.faults is not None and (health := gpu.health.state) != "OK":
            holders = [holding.holder for device in gpu.devices for holding in device.holdings]
            fingerprint = repr((gpu.health.codes, holders))
            severity = _HEALTH_SEVERITY[health]
            yield Condition(
                "health", gpu.uuid, severity, now_ms, partial(describer.health, gpu), fingerprint
            )
    if problem := node.source_problem:
        describe = partial(describer.source_problem, problem)
        yield Condition("telemetry_fault", "source", "warning", now_ms, describe, problem)
    if node.silent:
        yield from _silence(node, clock_ms, describer)
        return
    for gpu, device in node.devices():
        if device is gpu.devices[0] and gpu.frozen(config):
            describe = partial(describer.frozen, gpu)
            yield _telemetry_fault(f"frozen {gpu.uuid}", gpu.energy_moved_ms, describe, config)
        if device.assessment.reason != "active" and device.holdings:
            yield from _of_device(gpu, device, now_ms, describer, config)
    since_ms = node.unanswered_since_ms
    if since_ms is not None and now_ms - since_ms >= ms(config.rules.health.gone_seconds):
        yield _telemetry_fault("unanswered", since_ms, describer.unanswered, config)
    if node.agent is not None:
        if node.agent.skew_ms:
            yield _telemetry_fault(
                "clock", now_ms, partial(describer.skew, node.agent.skew_ms), config
            )
        if node.agent.in_trouble(now_ms):
            yield _telemetry_fault("times", now_ms, partial(describer.times, node.agent), config)
        if node.agent.has_second_agent(now_ms, node.interval_ms, node.hold_ms):
            yield _telemetry_fault("agents", now_ms, describer.two_agents, config)
    yield from _unclaimed(node, now_ms, describer, config)


def _telemetry_fault(
    subject: str, since_ms: int, describe: Describe, config: EngineConfig
) -> Condition:
    return Condition(
        "telemetry_fault", subject, "notice", since_ms, describe, grace_ms=config.grace_ms
    )


def _of_device(
    gpu: Gpu, device: Device, now_ms: int, describer: Describer, config: EngineConfig
) -> Iterator[Condition]:
    assessment, thresholds = device.assessment, device.thresholds
    # Subjects are hashed into finding ids, so their form must not change.
    place = f"{gpu.uuid} {device.instance}"
    if assessment.reason == "stuck_counter":
        yield _telemetry_fault(
            f"stuck {place}", now_ms, partial(describer.stuck_counter, gpu, device), config
        )
    if assessment.verdict not in ("idle", "stalled"):
        return
    # The verdict looks back over a window, so that is when its cause began.
    since_ms = max(assessment.verdict_since_ms - thresholds.window_ms, assessment.since_ms)
    for holding in device.holdings:
        holder = holding.holder
        # A job's account may become known late, and must not make it a new subject.
        namespace = holder.namespace if holder.kind == "pod" else holder.kind
        pid = holder.uid if holder.kind == "process" else ""
        # A guessed holder may be no holder at all, so it pages nobody.
        guessed = holder.kind == "unknown"
        severity: Severity = "notice" if guessed else "warning"
        condition = partial(
            Condition,
            subject=f"{place} {namespace} {holder.name} {pid} {holding.since_ms}",
            fingerprint=f"{device.price_nano} {len(device.holdings)} {assessment.reason} "
            f"{holder.uid} {holding.workload.key} {holding.team}",
            grace_ms=config.grace_ms,
        )
        if assessment.verdict == "stalled":
            yield condition(
                "stalled",
                severity=severity,
                since_ms=since_ms,
                describe=partial(describer.stalled, gpu, device, holding),
                may_open=now_ms - assessment.verdict_since_ms >= thresholds.stalled_after_ms,
            )
            continue
        yield condition(
            "idle",
            severity="notice",
            since_ms=since_ms,
            describe=partial(describer.idle, gpu, device, holding),
            warn_after_ms=None if guessed else thresholds.idle_warn_after_ms,
        )
        if assessment.memory_held_since_ms is not None:
            yield condition(
                "memory_held",
                severity=severity,
                since_ms=assessment.memory_held_since_ms,
                describe=partial(describer.memory_held, gpu, device, holding),
                may_open=now_ms - assessment.memory_held_since_ms
                >= thresholds.memory_held_after_ms,
            )


def _silence(node: Node, clock_ms: int, describer: Describer) -> Iterator[Condition]:
    facts = node.facts()
    if facts is not None and facts.removed:
        return
    # A node that never reported may still be installing its driver. And facts from before the
    # last sample prove nothing: the node may have been deleted while nobody was watching.
    facts_heard_ms = node.facts_heard_ms or 0
    should_be_up = (
        facts is not None
        and not facts.cordoned
        and node.at_ms is not None
        and facts_heard_ms >= max(node.heard_ms, clock_ms - FACTS_TRUSTED_MS)
    )
    yield Condition(
        "node_silent",
        "",
        "warning" if should_be_up else "notice",
        node.at_ms or node.first_heard_at_ms,
        partial(describer.silent, facts),
    )


def _unclaimed(
    node: Node, now_ms: int, describer: Describer, config: EngineConfig
) -> Iterator[Condition]:
    if node.unclaimed_since_ms is None or (facts := node.facts()) is None:
        return
    wait_ms = _unclaimed_wait_ms(facts, config)
    if wait_ms is not None and now_ms - node.unclaimed_since_ms >= wait_ms:
        describe = partial(describer.unclaimed, facts)
        fingerprint = repr((facts.drain_blockers, facts.price_usd_per_hour))
        yield Condition(
            "node_unclaimed", "", "notice", node.unclaimed_since_ms, describe, fingerprint
        )


def _unclaimed_wait_ms(facts: NodeFacts, config: EngineConfig) -> int | None:
    if facts.removed or facts.holders:
        return None
    if not facts.node_pool:
        return ms(config.rules.unclaimed_seconds) or None
    if facts.consolidate_after_seconds is None:
        return None
    return ms(facts.consolidate_after_seconds + config.rules.unclaimed_margin_seconds)
