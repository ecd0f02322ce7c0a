"""When each kind of finding holds."""

from collections.abc import Iterator
from functools import partial

from gpuwarden_schemas import Health, NodeFacts, Severity
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.node import Node
from gpuwarden_stream.engine.open_findings import Condition, Describe
from gpuwarden_stream.engine.summaries import Describer
from gpuwarden_stream.engine.tuning import Tuning, ms

FACTS_TRUSTED_MS = 900_000
"""Facts are repeated every few minutes. Older ones no longer show that a node should be up."""

_HEALTH_SEVERITY: dict[Health, Severity] = {"WARN": "notice", "HOT": "warning", "CRIT": "critical"}


def conditions(node: Node, now_ms: int, clock_ms: int, tuning: Tuning) -> Iterator[Condition]:
    """Yield all that holds for a node now."""
    say = Describer(node, now_ms)
    for gpu in node.gpus.values():
        if gpu.vitals.trouble is not None and (health := gpu.vitals.health) != "OK":
            holders = [hold.holder for device in gpu.devices for hold in device.holds]
            gist = repr((gpu.vitals.codes, holders))
            severity = _HEALTH_SEVERITY[health]
            yield Condition("health", gpu.uuid, severity, now_ms, partial(say.health, gpu), gist)
    if node.silent:
        yield from _silence(node, clock_ms, say)
        return
    for gpu, device in node.devices():
        if device is gpu.devices[0] and gpu.frozen(tuning):
            describe = partial(say.frozen, gpu)
            yield _fault(f"frozen {gpu.uuid}", gpu.energy_moved_ms, describe, tuning)
        if device.tenancy.reason != "active" and device.holds:
            yield from _of_device(gpu, device, now_ms, say, tuning)
    if node.sender is not None:
        if node.sender.skew_ms:
            yield _fault("clock", now_ms, partial(say.skew, node.sender.skew_ms), tuning)
        if node.sender.has_rival(now_ms, node.interval_ms):
            yield _fault("agents", now_ms, say.two_agents, tuning)
    yield from _unclaimed(node, now_ms, say, tuning)


def _fault(subject: str, since_ms: int, describe: Describe, tuning: Tuning) -> Condition:
    return Condition(
        "telemetry_fault", subject, "notice", since_ms, describe, grace_ms=tuning.grace_ms
    )


def _of_device(
    gpu: Gpu, device: Device, now_ms: int, say: Describer, tuning: Tuning
) -> Iterator[Condition]:
    tenancy, thresholds = device.tenancy, device.thresholds
    place = f"{gpu.uuid} {device.instance}"
    if tenancy.reason == "stuck_counter":
        yield _fault(f"stuck {place}", now_ms, partial(say.stuck_counter, gpu, device), tuning)
    if tenancy.verdict not in ("idle", "stalled"):
        return
    # The verdict looks back over a window, so that is when its cause began.
    since_ms = max(tenancy.verdict_since_ms - thresholds.window_ms, tenancy.since_ms)
    for hold in device.holds:
        holder = hold.holder
        # A job's account may be learnt late, and must not make it a new subject.
        namespace = holder.namespace if holder.kind == "pod" else holder.kind
        pid = holder.uid if holder.kind == "process" else ""
        about = partial(
            Condition,
            subject=f"{place} {namespace} {holder.name} {pid} {hold.since_ms}",
            gist=f"{device.price_nano} {len(device.holds)} {tenancy.reason} "
            f"{holder.uid} {hold.workload.key} {hold.team}",
            grace_ms=tuning.grace_ms,
        )
        if tenancy.verdict == "stalled":
            yield about(
                "stalled",
                severity="warning",
                since_ms=since_ms,
                describe=partial(say.stalled, gpu, device, hold),
                ripe=now_ms - tenancy.verdict_since_ms >= thresholds.stalled_after_ms,
            )
            continue
        yield about(
            "idle",
            severity="notice",
            since_ms=since_ms,
            describe=partial(say.idle, gpu, device, hold),
            warn_after_ms=thresholds.idle_warn_after_ms,
        )
        if tenancy.memory_held_since_ms is not None:
            yield about(
                "memory_held",
                severity="warning",
                since_ms=tenancy.memory_held_since_ms,
                describe=partial(say.memory_held, gpu, device, hold),
                ripe=now_ms - tenancy.memory_held_since_ms >= thresholds.memory_held_after_ms,
            )


def _silence(node: Node, clock_ms: int, say: Describer) -> Iterator[Condition]:
    facts = node.facts()
    if facts is not None and facts.removed:
        return
    # A node that never reported may still be installing its driver. And facts from before the
    # last sample prove nothing: the node may have been deleted while nobody was watching.
    vouched_ms = node.facts_heard_ms or 0
    should_be_up = (
        facts is not None
        and not facts.cordoned
        and node.at_ms is not None
        and vouched_ms >= max(node.heard_ms, clock_ms - FACTS_TRUSTED_MS)
    )
    yield Condition(
        "node_silent",
        "",
        "warning" if should_be_up else "notice",
        node.at_ms or node.first_heard_at_ms,
        partial(say.silent, facts),
    )


def _unclaimed(node: Node, now_ms: int, say: Describer, tuning: Tuning) -> Iterator[Condition]:
    if node.unclaimed_since_ms is None or (facts := node.facts()) is None:
        return
    wait_ms = _unclaimed_wait_ms(facts, tuning)
    if wait_ms is not None and now_ms - node.unclaimed_since_ms >= wait_ms:
        describe = partial(say.unclaimed, facts)
        gist = repr((facts.drain_blockers, facts.price_usd_per_hour))
        yield Condition("node_unclaimed", "", "notice", node.unclaimed_since_ms, describe, gist)


def _unclaimed_wait_ms(facts: NodeFacts, tuning: Tuning) -> int | None:
    if facts.removed or facts.holders:
        return None
    if not facts.node_pool:
        return ms(tuning.rules.unclaimed_seconds) or None
    if facts.consolidate_after_seconds is None:
        return None
    return ms(facts.consolidate_after_seconds + tuning.rules.unclaimed_margin_seconds)
