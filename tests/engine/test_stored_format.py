"""A checkpoint of format 1 must open whole in every later release.

`checkpoint_v1.bin` holds `first_half()`. Never write it again: add a file for each new format.
"""

from pathlib import Path

from gpuwarden_schemas import Counters, MigSample
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import Timeline, facts, gpu, owned, pod

PROFILED = {"sm_ratio": 0.7, "tensor_ratio": 0.6, "dram_ratio": 0.3, "power_watts": 60.0}


def gpus(minute):
    instances = tuple(
        MigSample(id=n, profile="3g.20gb", engine_ratio=0.0, holders=(pod(f"mig-{n}"),))
        for n in ([1] if 21 < minute < 22.5 else [1, 2])
    )
    return [
        gpu(0.0, pod("hog"), memory_used_mib=1144.0, energy_millijoules=int(minute * 60) + 9),
        gpu(0.9, pod("trainer"), index=1, counters=Counters(pcie_replays=int(minute)), **PROFILED),
        gpu(
            0.0,
            *([] if 21 < minute < 22.5 else [pod("blip")]),
            index=2,
            xid_gauge=79 * (minute > 5),
        ),
        gpu(None, index=3, model="NVIDIA A100", instances=instances, temperature_celsius=99.0),
    ]


def first_half():
    known = facts(owned(pod("hog", uid="1"), "api", team="search"), price_usd_per_hour=4.0)
    return Timeline().feed(known).run(22, gpus, agent_id="one")


def test_a_format_1_checkpoint_goes_on_as_if_it_had_never_been_stored():
    kept, restored = first_half(), first_half()
    data = Path(__file__).with_name("checkpoint_v1.bin").read_bytes()
    restored.pipeline.engine = Engine(Rules(), snapshots.restore(data, "", ""))
    for node in (kept, restored):
        node.run(15, gpus, agent_id="one")

    assert ("health", "critical") in restored.open()
    assert restored.records == kept.records
    assert restored.fleet.nodes == kept.fleet.nodes
    assert restored.rows() == kept.rows()
