from contextlib import suppress

import pytest
from grpclib.const import Status
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden_agent.holders.kubelet import parse_grants
from gpuwarden_schemas import Holder
from tests.node.helpers import names, reading, uuid

# GPU 0 is /dev/nvidia2, and GPU 1 is divided. The devices are 0, 1/1, 1/7, 1/8 and 2.
NODE = {
    "count": 3,
    "minors": [2, 0, 1],
    "instances": {1: {1: "3g.40gb", 7: "1g.10gb", 8: "1g.10gb"}},
}


def labelled(*pods, **node):
    result = reading(len(pods), **node)
    result.processes = None
    for gpu, pod in zip(result.gpus, pods, strict=True):
        gpu.holders = pod and (Holder(kind="pod", name=pod, namespace="ml", uid="u"),)
    return result


@pytest.mark.parametrize(
    ("device_id", "expected"),
    [
        (uuid(2), ["", "", "", "", "a"]),
        (f"{uuid(0)}::3", ["a", "", "", "", ""]),
        ("MIG-1-7", ["", "", "a", "", ""]),
        ("MIG-1-7::0", ["", "", "a", "", ""]),
        (f"MIG-{uuid(1)}/8/0", ["", "", "", "a", ""]),
        ("nvidia2", ["a", "", "", "", ""]),
        ("nvidia1/vgpu1", ["", "", "", "", "a"]),
        ("nvidia0/gi7", ["", "", "a", "", ""]),
        ("nvidia0/gi1/vgpu0", ["", "a", "", "", ""]),
        (uuid(9), ["", "", "", "", ""]),  # A GPU that has left the bus.
        ("MIG-unheard-of", ["", None, None, None, ""]),
        ("a-new-spelling", [None] * 5),
    ],
)
async def test_a_device_plugins_id_finds_its_device_or_leaves_doubt(
    kubelet, finder, device_id, expected
):
    kubelet.give("ml/a", device_id)
    assert names(await finder(socket=kubelet.socket).with_holders(reading(**NODE))) == expected


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ({"device": "gpu-2"}, ["a", "", "", "", ""]),
        ({"device": "gpu-0-mig-3g40gb-9-4"}, ["", "a", "", "", ""]),
        ({"device": "gpu-0-mig-1g10gb-19-0"}, ["", "", None, None, ""]),
        ({"driver": "", "cdi": "k8s.gpu.nvidia.com/device=gpu-1"}, ["", "", "", "", "a"]),
        ({"driver": "compute-domain.nvidia.com", "device": "channel-0"}, [""] * 5),
    ],
)
async def test_a_dra_claim_finds_its_device_or_leaves_doubt(kubelet, finder, claim, expected):
    kubelet.claim("ml/a", **claim)
    assert names(await finder(socket=kubelet.socket).with_holders(reading(**NODE))) == expected


async def test_those_who_only_watch_or_check_a_gpu_do_not_hold_it(kubelet, finder):
    for device in ("gpu-0", "gpu-1", "gpu-2"):
        kubelet.claim("gpu-operator/nvidia-dcgm-exporter-dra-x2k4p", device)
        kubelet.claim("tools/probe", device, name="probe-admin-gpus-q4jr6")
    kubelet.claim("gpu-operator/nvidia-dra-validator-x2k4p", "gpu-0")
    kubelet.give("gpu-operator/nvidia-device-plugin-validator-x2k4p", uuid(1))
    kubelet.claim("ml/admin", "gpu-2", name="admin-gpu-q4jr6")
    held = await finder(socket=kubelet.socket).with_holders(reading(3, minors=[0, 1, 2]))
    assert names(held) == ["", "", "admin"]


async def test_a_pod_whose_device_went_to_another_has_finished(kubelet, finder):
    holders = finder(socket=kubelet.socket)
    kubelet.give("ml/done", uuid(0), uuid(1))
    assert names(await holders.with_holders(reading(2))) == ["done", "done"]
    kubelet.give("ml/next", uuid(0))
    assert names(await holders.with_holders(reading(2))) == ["next", ""]
    kubelet.release("ml/next")
    assert names(await holders.with_holders(reading(2))) == ["", ""]


async def test_a_shared_gpu_lists_each_pod_once_and_network_cards_are_not_gpus(kubelet, finder):
    kubelet.give("ml/b", f"{uuid(0)}::0", f"{uuid(0)}::1", resource="nvidia.com/gpu.shared")
    kubelet.give("ml/a", f"{uuid(0)}::2", resource="nvidia.com/renamed")
    kubelet.give("ml/c", "0000:3b:00.2", resource="nvidia.com/hostdev")
    first, second = await finder(socket=kubelet.socket).with_holders(reading(2))
    assert first.holders == tuple(Holder(kind="pod", name=n, namespace="ml") for n in "ab")
    assert second.holders == ()


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("failure", Status.RESOURCE_EXHAUSTED), ("hangs", True), ("raw", b"\x0a\x7fcut short")],
)
async def test_a_failed_call_is_unavailable_and_never_none(kubelet, finder, attribute, value):
    kubelet.give("ml/a", uuid(0))
    holders = finder(socket=kubelet.socket)
    setattr(kubelet, attribute, value)
    assert names(await holders.with_holders(reading(2))) == [None, None]
    assert "Cannot ask the kubelet" in holders.problems[0]
    setattr(kubelet, attribute, None)
    assert names(await holders.with_holders(reading(2))) == ["a", ""]
    assert holders.problems == []


async def test_a_restarting_kubelet_does_not_turn_a_pod_into_a_process(kubelet, finder, proc):
    kubelet.give("ml/a", uuid(0))
    proc.add(7, cgroup="0::/kubepods.slice/pod1")
    holders, node = finder(socket=kubelet.socket), reading(2, pids={7: 0})
    assert names(await holders.with_holders(node)) == ["a", ""]
    kubelet.stop()
    assert names(await holders.with_holders(node)) == [None, None]
    kubelet.release("ml/a")
    kubelet.start()
    assert names(await holders.with_holders(node)) == ["", ""]


async def test_in_a_pod_without_the_socket_no_gpu_looks_free(finder, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert names(await finder().with_holders(reading(2))) == [None, None]
    assert names(await finder().with_holders(labelled("a", ()))) == ["a", ""]


async def test_doubt_does_not_keep_an_ended_pod_on_its_gpu(kubelet, finder):
    kubelet.give("ml/a", uuid(0))
    kubelet.give("ml/odd", "a-new-spelling")
    holders = finder(socket=kubelet.socket)
    assert names(await holders.with_holders(reading(2))) == ["a", None]
    kubelet.release("ml/a")
    assert names(await holders.with_holders(reading(2))) == ["", None]
    assert names(await holders.with_holders(reading(2))) == [None, None]


async def test_labels_settle_only_what_the_kubelet_leaves_open(kubelet, finder):
    kubelet.give("ml/a", "a-new-spelling")
    kubelet.give("ml/b", uuid(1))
    gpus = await finder(socket=kubelet.socket).with_holders(labelled("a", "stale", "stale"))
    assert names(gpus) == ["a", "b", None]


@pytest.mark.parametrize(("patience", "expected"), [(3600, [None, None]), (0, ["", ""])])
async def test_vanished_labels_are_a_gap_at_first_and_an_ended_pod_later(
    finder, patience, expected
):
    holders = finder(label_patience=patience)
    assert names(await holders.with_holders(labelled("a", ()))) == ["a", ""]
    assert names(await holders.with_holders(labelled(None, None))) == expected


@given(st.binary(max_size=60))
def test_any_answer_is_read_or_refused(answer):
    with suppress(ValueError):
        assert all(grant.holder.name for grant in parse_grants(answer))
