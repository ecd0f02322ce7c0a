"""What cannot be used goes to the rejected topic with its reason, and the stream goes on."""

import json

from gpuwarden_schemas import REJECTED, encode
from tests.support.messages import START_MS, gpu, pod, sample
from tests.support.stack import metric

KEY = b"default/n1"


def changed(gpus=(), **fields):
    return json.dumps(json.loads(encode(sample(START_MS, gpus))) | fields).encode()


BAD = [
    (KEY, b"\xff\x00 garbage", "JSON is malformed"),
    (KEY, encode(sample(START_MS, []))[:-9], "truncated"),
    (KEY, b"[" * 100_000, "Expected `object`"),
    (KEY, None, "no value"),
    (KEY, changed(type="hologram"), "If a newer agent sent it, upgrade the workers"),
    (KEY, changed(padding="x" * 1_000_000), "the limit is 1,000,000"),
    (KEY, changed([gpu(0.5, index=n) for n in range(129)]), "length <= 128 - at `$.gpus`"),
    (KEY, changed([gpu(0.5, pod("x" * 513))]), "length <= 512"),
    (KEY, changed([gpu(1.5)]), "`$.gpus[0].engine_ratio`"),
    (b"default/n2", changed(), "its key must be 'default/n1'"),
    (None, changed(), "its key must be 'default/n1'"),
]


def test_each_is_set_aside_and_the_samples_around_it_count(stack):
    (worker,) = stack.up("stream")
    records = []
    for number, (key, value, _) in enumerate(BAD, start=1):
        newer = changed([gpu(0.5, pod("train"))], at_ms=START_MS + number * 30_000, new_field=[1])
        records += [(key, value), (KEY, newer)]
    records.append((KEY, changed([gpu(0.5, pod("train"), xids=(79,))], at_ms=START_MS + 360_000)))

    stack.send(records, partition=0)

    stack.wait_checkpointed()
    rejections = stack.messages(REJECTED)
    for rejection, (_, value, reason) in zip(rejections, BAD, strict=True):
        assert reason in rejection.reason
        assert rejection.size_bytes == len(value or b"")
        assert rejection.payload == (value or b"")[:16_384]
    assert [record.key for record in stack.records("rejected")] == [key for key, _, _ in BAD]
    (state,) = stack.fleet().nodes.values()
    assert state.devices[0].samples == len(BAD) + 1
    assert metric(worker, "gpuwarden_stream_rejected_messages_total") == len(BAD)
    assert worker.log.count("Rejected offset") <= 2
