"""What the daemons skip or spread to stay cheap and to page quickly, and when they must not."""

import gc
import weakref
from contextlib import aclosing

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from msgspec.structs import replace

from gpuwarden_schemas import STATE, KafkaSettings, NodeState, encode
from gpuwarden_sinks.fragmentation.device_groups import device_groups
from gpuwarden_sinks.fragmentation.supply import cache_of
from gpuwarden_sinks.server import gc_tuning, topic_reader
from gpuwarden_sinks.server.store import FILE_NAME, Store
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.worker.worker import next_turn
from tests.support.messages import START_MS, Timeline, facts, gpu, owned, pod, sample

KEY = "default/n1"
CHANGES = {
    "uuid": "GPU-other",
    "instance": 1,
    "profile": "1g.5gb",
    "model": "L4",
    "nvlink_island": 3,
    "price_usd_per_hour": 9.0,
    "verdict": "idle",
    "reason": "spinning",
    "health": "CRIT",
    "holdings": (),
    "holders_stale": True,
}


@pytest.fixture
def fleet():
    timeline = Timeline().feed(facts(owned(pod("a"), "a")))
    return timeline.run(1, [gpu(0.9, pod("a")), gpu(0, index=1)]).fleet


def with_device(state, **fields):
    return replace(state, devices=(replace(state.devices[0], **fields), *state.devices[1:]))


def test_only_a_heartbeat_is_kept_from_those_who_listen_for_changes(fleet):
    state, changed, all_ = fleet.nodes[KEY], [], []
    fleet.on_node_changed.append(lambda _, new: changed.append(new))
    fleet.on_node.append(lambda _, new: all_.append(new))
    heartbeat = replace(
        with_device(state, activity_ratio=0.5, temperature_celsius=70.0, samples=99),
        sampled_at_ms=state.sampled_at_ms + 60_000,
        facts=replace(state.facts, at_ms=state.facts.at_ms + 60_000),
    )
    fleet.apply(heartbeat)
    assert (changed, all_) == ([], [heartbeat])

    for other in (
        *(with_device(state, **{name: value}) for name, value in CHANGES.items()),
        replace(state, devices=state.devices[:1]),
        replace(state, silent=True),
        replace(state, sampled_at_ms=None),
        replace(state, facts=None),
        replace(state, facts=replace(state.facts, cordoned=True)),
    ):
        changed.clear()
        fleet.apply(other)
        fleet.apply(state)
        assert changed == [other, state]


def test_device_groups_outlive_a_heartbeat_with_its_readings_but_not_a_change(fleet):
    cache, state = cache_of(fleet), with_device(fleet.nodes[KEY], instance=1, profile="1g.5gb")
    cache.follow(fleet)
    fleet.apply(state)
    groups = cache.groups(KEY, state)
    assert len(groups) == 2

    fleet.apply(heartbeat := with_device(state, activity_ratio=0.5))
    assert cache.groups(KEY, heartbeat) is groups
    assert list(map(vars, groups)) == list(map(vars, device_groups(heartbeat)))

    fleet.apply(failed := with_device(heartbeat, health="CRIT"))
    assert cache.groups(KEY, failed)[0].slots == ["sick"]


def test_a_cycle_that_was_frozen_is_freed_at_the_next_thaw():
    class Cycle:
        def __init__(self):
            self.itself = self

    early, late = weakref.ref(Cycle()), weakref.ref(held := Cycle())
    try:
        gc_tuning.collect(1)
        del held
        gc_tuning.collect(2)
        assert (early(), late() is None) == (None, False)
        gc_tuning.collect(gc_tuning.FIRST_THAW)
        assert late() is None
    finally:
        gc.unfreeze()


def test_checkpoints_that_a_backlog_delayed_take_turns_again():
    assert [next_turn(due, 250, 120) for due in (10, 20, 120, 250)] == [370, 260, 360, 370]


def test_states_drained_in_parts_are_the_same_and_no_finding_waits_for_them():
    whole, parted = Engine(Rules()), Engine(Rules())
    for offset in range(5):
        failing = replace(sample(START_MS, [gpu(0.9, xids=(79,))]), node=f"n{offset}")
        whole.feed(failing, offset)
        parted.feed(failing, offset)

    expected, parts = whole.drain(), [parted.drain(2) for _ in range(4)]
    assert [len(part.states) for part in parts] == [2, 2, 1, 0]
    assert [state for part in parts for state in part.states] == expected.states
    assert parts[0].findings == expected.findings != []


def test_only_a_quick_write_that_kafka_will_copy_skips_the_sync(tmp_path):
    store = Store(tmp_path / FILE_NAME)

    def syncs():
        return store.execute("PRAGMA synchronous") == [(2,)]

    with store.quick_transaction():
        assert syncs()
    store.group = "gpuwarden.server.default"
    with store.quick_transaction():
        assert not syncs()
    with pytest.raises(KeyError), store.quick_transaction():
        raise KeyError
    with store.transaction():
        assert syncs()


async def test_a_large_fetch_comes_in_parts_and_only_the_last_has_caught_up(kafka, topic_prefix):
    name = STATE.name(topic_prefix)
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
    await admin.start()
    await admin.create_topics([NewTopic(name, 1, 1)])
    await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=kafka.bootstrap, enable_idempotence=True) as out:
        for offset in range(120):
            await out.send(name, encode(NodeState(cluster="c", node="n", offset=offset)), b"c/n")

    offsets, settings = [], KafkaSettings(bootstrap=kafka.bootstrap, prefix=topic_prefix)
    async with aclosing(topic_reader.follow(settings, [STATE], {})) as batches:
        async for batch in batches:
            offsets += [state.offset for _, _, state in batch.records]
            assert len(batch.records) <= 50
            assert batch.positions.get((name, 0), 0) == len(offsets)
            if batch.caught_up:
                break
    assert offsets == list(range(120))
