"""Health causes are stored and published as codes, so their sentences can be reworded."""

import dataclasses
import zlib

import cramjam
import msgspec
import pytest

from gpuwarden_common.health_causes import CAUSES
from gpuwarden_schemas import Acknowledgement, Counters
from gpuwarden_stream import snapshots
from tests.release.samples import V1
from tests.release.telemetry import (
    FAULTY_NODE,
    RESET_XIDS,
    RESTART_XIDS,
    faults_timeline,
    faulty_gpus,
    quiet_gpus,
    run_faulty,
)
from tests.release.test_checkpoints import STILL_LISTED, health, restore, resume

HEAD, CHECKSUM = len(b"gpuwarden") + 1, 4
CODES = {
    "well": (),
    "lost": ("lost",),
    "gone": ("gone",),
    "remap-failed": ("row_remap_failed",),
    "volatile-ecc": ("ecc_uncorrected_volatile",),
    "lifetime-ecc": ("ecc_uncorrected_lifetime",),
    "hot": ("overheated",),
    "throttled": ("thermal_throttling",),
    "remap-pending": ("row_remap_pending",),
    "pcie-replays": ("pcie_replays",),
    "corrected-ecc": ("ecc_corrected_rising",),
    "several": (
        *("row_remap_failed", "xid_48", "xid_79"),
        *("overheated", "row_remap_pending", "xid_94"),
    ),
    **{f"reset-xid-{xid}": (f"xid_{xid}",) for xid in RESET_XIDS},
    **{f"restart-xid-{xid}": (f"xid_{xid}",) for xid in RESTART_XIDS},
    **{f"old-xid-{xid}": (f"xid_{xid}_unknown_age",) for xid in (8, 46, 79, 94)},
}


def body(checkpoint):
    return bytes(cramjam.zstd.decompress(checkpoint[HEAD:-CHECKSUM]))


def restore_with_unknown(sentence):
    """Restore the release's checkpoint, with one stored sentence changed to an unknown one."""
    data = (V1 / "engine.checkpoint").read_bytes()
    old, new = map(msgspec.msgpack.encode, (sentence, "something else"))
    data = data[:HEAD] + bytes(cramjam.zstd.compress(body(data).replace(old, new)))
    return resume(snapshots.restore(data + zlib.crc32(data).to_bytes(CHECKSUM), "", ""))


def device(timeline, uuid):
    return next(device for device in timeline.devices() if device.uuid == uuid)


@pytest.mark.parametrize("start", [faults_timeline, restore], ids=["live", "migrated"])
def test_states_and_findings_carry_each_cause_s_code(start):
    timeline = start()
    assert {d.uuid: d.health_codes for d in timeline.devices()} == CODES
    findings = [f for f in timeline.fleet.open.values() if f.kind == "health"]
    assert {f.uuid: f.health_codes for f in findings} | {"well": ()} == CODES
    assert device(timeline, "hot").health_reasons == ("it reached 99 °C, and its limit is 93 °C",)
    for each in timeline.devices():
        assert len(each.health_reasons) == len(each.health_codes)
        assert not each.health_codes or CAUSES[each.health_codes[0]].state == each.health


def test_a_migrated_finding_is_not_sent_again_as_changed():
    kept, restored = faults_timeline(), restore()
    for timeline in (kept, restored):
        timeline.records.clear()
        run_faulty(timeline, 2, faulty_gpus)
    assert [record.id for record in restored.records] == [record.id for record in kept.records]


@pytest.mark.parametrize("stored_by", ["release 1.0", "this release"])
def test_a_stored_failed_remap_clears_with_the_flag_after_a_rewording(stored_by, monkeypatch):
    data = (V1 / "engine.checkpoint").read_bytes()
    if stored_by == "this release":
        data = snapshots.dump(snapshots.restore(data, "", ""))
    reworded = dataclasses.replace(CAUSES["row_remap_failed"], sentence="new words")
    monkeypatch.setitem(CAUSES, "row_remap_failed", reworded)

    timeline = resume(snapshots.restore(data, "", ""))
    assert device(timeline, "remap-failed").health_reasons == ("new words",)
    (finding,) = [f for f in timeline.fleet.open.values() if f.uuid == "remap-failed"]
    cleared = Counters(row_remap_failed=False)
    run_faulty(timeline, 1, lambda _: quiet_gpus(STILL_LISTED, counters=cleared))
    assert health(timeline)["remap-failed"] == "OK"
    assert finding.id not in timeline.fleet.open


@pytest.mark.parametrize("cure", ["reset", "acknowledgement"])
def test_an_unknown_stored_fault_stays_latched_until_a_reset_or_an_acknowledgement(cure):
    timeline = restore_with_unknown("XID 79 (fallen off the bus)")
    run_faulty(timeline, 20, lambda _: quiet_gpus(energy_millijoules=10**10))
    failed = device(timeline, "reset-xid-79")
    assert (failed.health, failed.health_codes) == ("CRIT", ("unrecognized_fault",))
    if cure == "reset":
        run_faulty(timeline, 1, lambda _: quiet_gpus(energy_millijoules=1))
    else:
        timeline.feed(Acknowledgement(cluster="default", node=FAULTY_NODE, at_ms=timeline.now_ms))
    assert health(timeline)["reset-xid-79"] == "OK"


def test_an_unknown_stored_warning_stays_a_warning_and_expires():
    timeline = restore_with_unknown("its PCIe link is replaying packets")
    assert health(timeline)["pcie-replays"] == "WARN"
    assert health(run_faulty(timeline, 16, lambda _: quiet_gpus()))["pcie-replays"] == "OK"
