"""A node at the limit of holders keeps its devices and its dollars."""

from random import Random

from msgspec.structs import replace

from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_schemas import STATE, USAGE, encode
from gpuwarden_stream.worker.large_records import fits, state_value, usage_values
from tests.support.messages import START_MS, Timeline, facts, gpu, owned, pod, sample


def crowd(name):
    pods = [[pod(name(f"{index}-{n}")) for n in range(256)] for index in range(8)]
    known = [owned(each, name(each.name[:9]), team="vision") for row in pods for each in row]
    gpus = [gpu(0.5, *row, index=index) for index, row in enumerate(pods)]
    return facts(*known, price_usd_per_hour=12.0, physical_gpus=8), gpus


def nano_usd(spans):
    return sum(sum(row.cost_nano_usd.values()) for span in spans for row in span.holdings)


def test_through_kafka(stack):
    node, gpus = crowd(lambda short: f"{short}-inference-server-of-the-vision-team")
    stack.create_topics()
    samples = [sample(START_MS + step * 30_000, gpus, interval_ms=30_000) for step in range(11)]
    stack.publish([node, *samples])
    stack.up("stream")
    (span,) = stack.wait(lambda: stack.messages(USAGE))
    assert len(span.holdings) == 2048
    assert nano_usd([span]) == 10**9
    state = stack.wait(lambda: [s for s in stack.messages(STATE) if s.devices])[-1]
    assert [len(device.holdings) for device in state.devices] == [256] * 8
    assert min(len(encode(span)), len(encode(state))) > MESSAGE_BYTES_MAX


def test_names_that_do_not_compress_cost_no_dollar_and_no_device():
    random = Random(1)
    node, gpus = crowd(lambda short: short + random.randbytes(245).hex())
    timeline = Timeline().feed(node).run(5, gpus)
    (span,), (state,) = timeline.usage, timeline.fleet.nodes.values()
    span = replace(span, gpus=(replace(span.gpus[0], new_pcie_replays=3),))

    values = usage_values(span)
    parts = [USAGE.decode(value) for value in values]
    assert len(parts) > 1
    assert all(map(fits, values))
    assert [p.from_ms for p in parts] == [span.from_ms, *(p.to_ms for p in parts[:-1])]
    assert nano_usd(parts) == 10**9
    assert sum(each.new_pcie_replays or 0 for part in parts for each in part.gpus) == 3

    assert fits(value := state_value(state))
    assert [d.holders_stale and bool(d.holdings) for d in STATE.decode(value).devices] == [True] * 8
