"""XIDs from the kernel log, and counting each once across sources."""

import os

import pytest

from gpuwarden_agent.sources import xids
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_agent.sources.continuity import Continuity
from gpuwarden_agent.sources.kernel_log import KernelLog
from gpuwarden_agent.sources.settings import SOURCE_NAMES
from gpuwarden_schemas import GpuSample
from tests.sources.waiting import until

BUSES = {"GPU-a": "00000000:3B:00.0"}
CHANGED = "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
FATAL = "NETIR_INT  Fatal   XC0 i0 Link 03"


def record(code, text="", slot="PCI:0000:3b:00"):
    return f"4,812,5000000,-;NVRM: Xid ({slot}): {code}, {text}\n".encode()


def told(source, **values):
    watched = frozenset(BUSES if source == "nvml" else ())
    gpu = GpuSample(uuid="GPU-a", power_watts=70, **values)
    return NodeReading(source, [gpu], False, xids_watched=watched, buses=BUSES)


@pytest.fixture
def join(tmp_path):
    """Write records to a pipe, which has no end, as /dev/kmsg has none, and join one round."""
    os.mkfifo(path := tmp_path / "kmsg")
    pipe, log = os.open(path, os.O_RDWR), KernelLog(str(path))
    continuity = Continuity(log)

    def round(*parts):
        os.write(pipe, b"".join(part for part in parts if isinstance(part, bytes)))
        readings = [part for part in parts if not isinstance(part, bytes)]
        return continuity.join(readings or [told("nvidia-smi")], frozen=()).gpus[0]

    yield round
    log.close()
    os.close(pipe)


@pytest.mark.parametrize("name", SOURCE_NAMES)
async def test_the_log_is_mapped_by_pci_address_and_its_past_is_old(gpus, watch, name):
    gpus.log_xid(0, 48)
    source = watch(name)
    first = await until(source)

    gpus.log_xid(1, 79)
    second = await until(source)

    assert [(gpu.xids, gpu.old_xids) for gpu in first.gpus] == [((), (48,)), ((), ())]
    assert [(gpu.xids, gpu.old_xids) for gpu in second.gpus] == [((), ()), ((79,), ())]


def test_one_xid_from_four_places_counts_once_and_a_repeat_counts_again(join):
    gpus = [
        join(told("nvml"), told("dcgmi", xid_gauge=0)),
        join(told("nvml"), record(94)),
        join(told("nvml", xids=(94,))),
        join(told("dcgmi", xid_gauge=94)),
        join(told("dcgm-exporter", xids=(94,), old_xids=(94, 63))),
        join(told("nvml", xids=(94, 94)), record(94), record(94)),
    ]

    assert [gpu.xids for gpu in gpus] == [(), (94,), (), (), (), (94, 94)]
    assert [code for gpu in gpus for code in gpu.old_xids] == [63]
    assert {gpu.xid_gauge for gpu in gpus} == {None}


def test_a_gauge_stops_passing_through_once_the_log_has_told_of_its_xid(join):
    assert join(told("dcgm-exporter", xid_gauge=0)).xid_gauge == 0

    logged = join(told("dcgm-exporter", xid_gauge=0), record(79))
    later = join(told("dcgm-exporter", xid_gauge=79))

    assert [(gpu.xids, gpu.xid_gauge) for gpu in (logged, later)] == [((79,), None), ((), None)]


def test_a_count_that_follows_a_gauge_is_the_same_xid(join):
    join(told("dcgmi", xid_gauge=0))
    assert join(told("dcgmi", xid_gauge=79)).xid_gauge == 79
    assert join(told("dcgm-exporter", xids=(79,)), told("dcgmi", xid_gauge=79)).xids == ()


def test_an_xid_long_after_another_sources_is_a_new_one(join, monkeypatch):
    join(told("nvml", xids=(94,)))
    monkeypatch.setattr(xids, "_LAG_SECONDS", -1)
    assert join(told("dcgm-exporter", xids=(94,))).xids == (94,)


def test_only_new_lines_set_the_recovery_action(join):
    assert join(record(154, CHANGED), record(149, FATAL)).recovery_action == ""
    assert join(told("dcgmi", recovery_action="none"), record(154, CHANGED)).recovery_action == (
        "reboot"
    )
    assert join(record(149, FATAL)).recovery_action == "reset"
    assert join(told("nvml", recovery_action="none"), record(149, FATAL)).recovery_action == "none"
    assert join(record(145, "RLW_CTRL Nonfatal XC0 i0 Link 00")).recovery_action == ""


def test_odd_records_and_storms_hide_nothing_and_invent_nothing(join):
    join()
    quoted = b"6,9,1,-;audit: comm=;NVRM: Xid (PCI:0000:3b:00): 48, \xff\n SUBSYSTEM=pci\n"
    cut = record(63, slot="0000:3B:00")

    first = join(quoted, record(95, slot="PCI:0000:5e:00"), record(13) * 400, record(79), cut[:30])

    assert set(first.xids) == {13, 79}
    assert join(cut[30:]).xids == (63,)


def test_a_log_that_cannot_be_read_says_why(tmp_path):
    log = KernelLog(str(tmp_path / "absent"))

    assert log.read(BUSES) == {}
    assert "No such file" in log.problem
