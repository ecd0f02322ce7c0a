"""What holds for any input at all."""

from collections import Counter
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwarden_schemas import (
    FINDINGS,
    STATE,
    TELEMETRY,
    USAGE,
    Acknowledgement,
    Counters,
    JobOutcome,
    MigSample,
    NodeUsage,
    Tick,
    encode,
)
from gpuwarden_sinks.fleet.totals import totals
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import START_MS, facts, gpu, owned, pod, sample

RULES = Rules(window_seconds=30, grace_seconds=20, silent_seconds=40, forget_seconds=120)
PRICE = 7.0

ratios = st.sampled_from([None, 0.0, 0.0, 0.0, 0.5, 1.0])
pods = st.builds(pod, st.sampled_from("abc"), uid=st.sampled_from(["", "1", "2"]))
holders = st.none() | st.lists(pods, max_size=3).map(tuple)
counts = st.none() | st.integers(0, 2)
instances = st.builds(
    MigSample,
    id=st.integers(0, 2),
    profile=st.sampled_from(["", "1g.5gb", "4g.20gb"]),
    engine_ratio=ratios,
    holders=holders,
)
gpus = st.builds(
    gpu,
    ratios,
    index=st.integers(0, 2),
    holders=holders,
    memory_used_mib=st.sampled_from([None, 0.0, 2000.0, 1e15]),
    energy_millijoules=counts,
    xid_gauge=st.sampled_from([None, 0, 31, 79]),
    counters=st.builds(Counters, pcie_replays=counts, ecc_uncorrected_volatile=counts),
    instances=st.just(()) | st.lists(instances, max_size=2).map(tuple),
)


@st.composite
def histories(draw):
    """Churn, gaps, repeats and reordering. Most samples repeat the last, so that windows fill."""
    messages, at_ms, listed = [], START_MS, []
    for _ in range(draw(st.integers(1, 25))):
        match draw(
            st.sampled_from(
                ["change", "change", "stay", "stay", "old", "facts", "wait", "ack", "end"]
            )
        ):
            case "change":
                listed = draw(st.lists(gpus, max_size=3))
            case "old" if messages:
                messages.append(draw(st.sampled_from(messages)))
            case "facts":
                known = [owned(holder, "owner") for holder in draw(st.lists(pods, max_size=2))]
                removed = draw(st.integers(0, 9)) == 9
                messages.append(facts(*known, price_usd_per_hour=PRICE, removed=removed))
            case "wait":
                for _ in range(draw(st.integers(1, 20))):
                    messages.append(Tick(at_ms=(at_ms := at_ms + 10_000)))
            case "ack":
                messages.append(Acknowledgement(cluster="default", node="n1", at_ms=at_ms))
            case "end":
                holder = draw(pods)
                ended = {"holder": holder, "workload": owned(holder, "owner").workload}
                ended |= {"ended_at_ms": at_ms, "result": "failed"}
                messages.append(JobOutcome(cluster="default", node="n1", **ended))
        lists_all_gpus = draw(st.booleans())
        for _ in range(draw(st.integers(1, 5))):
            at_ms += 10_000
            messages += [sample(at_ms, listed, lists_all_gpus=lists_all_gpus), Tick(at_ms=at_ms)]
    return [TELEMETRY.decode(encode(message)) for message in messages]


def outputs(messages, restart_at=()):
    engine = Engine(RULES)
    for offset, message in enumerate(messages):
        if offset in restart_at:
            engine = Engine(RULES, snapshots.restore(snapshots.dump(engine.memory), "", ""))
        engine.feed(message, offset)
        yield engine.drain()
    engine.finish()
    yield engine.drain()


@settings(deadline=None, max_examples=120, derandomize=True)
@given(histories())
def test_counts_money_and_findings_stay_consistent(messages):
    spans, open_ids = [], set()
    for output in outputs(messages):
        for finding in output.findings:
            assert FINDINGS.decode(encode(finding)) == finding
            assert finding.opened_at_ms <= finding.updated_at_ms
            (open_ids.add if finding.resolved_at_ms is None else open_ids.remove)(finding.id)
        for state in output.states:
            assert STATE.decode(encode(state)) == state
            assert set(state.open_findings) == open_ids
            counted = totals(state.devices)
            assert counted.idle <= counted.allocated <= counted.devices
            assert all((d.verdict == "free") == (not d.holdings) for d in state.devices)
        for usage in output.usage:
            assert USAGE.decode(encode(usage)) == usage
            spans += [usage] if isinstance(usage, NodeUsage) else []
    assert all(a.from_ms < b.from_ms or a.offset < b.offset for a, b in pairwise(spans))
    warming_ms = Counter()
    for span in spans:
        for row in span.holdings:
            held = row.uuid, row.instance, row.holder and row.holder.name
            warming_ms[held] += row.verdict_ms.get("warming", 0) - sum(row.reclassified_ms.values())
            assert warming_ms[held] >= 0
        for uuid in {row.uuid for row in span.holdings}:
            rows = [row for row in span.holdings if row.uuid == uuid]
            gpu_ms = sum(sum(row.verdict_ms.values()) * row.gpu_share for row in rows)
            assert gpu_ms <= (span.to_ms - span.from_ms) * 1.000001


@settings(deadline=None, max_examples=100, derandomize=True)
@given(histories(), st.sets(st.integers(0, 150), min_size=1))
def test_a_restart_from_a_checkpoint_changes_nothing(messages, restart_at):
    assert list(outputs(messages, restart_at)) == list(outputs(messages))
