"""The telemetry from which release 1.0 wrote the sample checkpoints. It must not change."""

from gpuwarden_schemas import Counters, MigSample
from tests.support.messages import MINUTE_MS, Timeline, facts, gpu, owned, pod

STORED_AT_MINUTE = 22
FAULTY_NODE = "faulty-node"
RESET_XIDS = (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
RESTART_XIDS = (
    *(8, 39, 40, 41, 54, 60, 68, 70, 71, 72, 75, 76, 77, 88, 89, 94, 139, 154),
    *(*range(82, 87), *range(96, 106), *range(126, 136), *range(144, 151)),
)

# Each GPU is named after its cause. These are its health, and its readings from minute 15 on.
CAUSES = {
    "well": ("OK", {}),
    "lost": ("CRIT", {"lost": True}),
    "gone": ("CRIT", {}),
    "remap-failed": ("CRIT", {"counters": Counters(row_remap_failed=True)}),
    "volatile-ecc": ("CRIT", {"counters": Counters(ecc_uncorrected_volatile=2)}),
    "lifetime-ecc": ("CRIT", {"counters": Counters(ecc_uncorrected_lifetime=1)}),
    "hot": ("HOT", {"temperature_celsius": 99.0}),
    "throttled": ("HOT", {"throttle_reasons": 0x20}),
    "remap-pending": ("WARN", {"counters": Counters(row_remap_pending=True)}),
    "pcie-replays": ("WARN", {"counters": Counters(pcie_replays=7)}),
    "corrected-ecc": ("WARN", {}),
    "several": (
        "CRIT",
        {
            "xids": (48, 79, 94),
            "temperature_celsius": 96.0,
            "counters": Counters(row_remap_failed=True, row_remap_pending=True),
        },
    ),
    **{f"reset-xid-{code}": ("CRIT", {"xids": (code,)}) for code in RESET_XIDS},
    **{f"restart-xid-{code}": ("WARN", {"xids": (code,)}) for code in RESTART_XIDS},
    **{f"old-xid-{code}": ("WARN", {"xid_gauge": code}) for code in (8, 46, 79, 94)},
}


def quiet_gpus(causes=CAUSES, **readings):
    """These GPUs, with readings that show no fault."""
    readings = {"temperature_celsius": 50.0, "throttle_reasons": 0} | readings
    return [
        gpu(0.0, index=index, uuid=cause, **readings)
        for index, cause in enumerate(CAUSES)
        if cause in causes
    ]


def faulty_gpus(minute):
    gpus = []
    for cause, (_, fault) in CAUSES.items():
        readings = {"energy_millijoules": 10**9 + round(minute * 60)}
        if minute >= 15:
            readings |= fault
        else:
            readings["counters"] = Counters(pcie_replays=0, ecc_uncorrected_lifetime=0)
        if cause == "corrected-ecc":
            readings["counters"] = Counters(ecc_corrected_volatile=int(minute + 5))
        gpus += quiet_gpus([cause], **readings) if cause != "gone" or minute < 15 else []
    return gpus


def run_faulty(timeline, minutes, gpus):
    return timeline.run(minutes, lambda minute: {FAULTY_NODE: gpus(minute)}, lists_all_gpus=True)


def faults_timeline():
    """What `engine.checkpoint` holds."""
    timeline = Timeline()
    # Correctable ECC errors must rise in three windows, so this begins in the one before minute 0.
    timeline.now_ms -= 3 * MINUTE_MS
    # An XID is of unknown age only if it appears during a gap in the samples.
    run_faulty(timeline, 14, faulty_gpus).wait(1)
    return run_faulty(timeline, STORED_AT_MINUTE - 15, faulty_gpus)


def working_gpus(minute):
    profiled = {"sm_ratio": 0.7, "tensor_ratio": 0.6, "dram_ratio": 0.3, "power_watts": 60.0}
    away = 21 < minute < 22.5
    instances = tuple(
        MigSample(id=n, profile="3g.20gb", engine_ratio=0.0, holders=(pod(f"mig-{n}"),))
        for n in ([1] if away else [1, 2])
    )
    return [
        gpu(0.0, pod("hog"), memory_used_mib=1144.0, energy_millijoules=int(minute * 60) + 9),
        gpu(0.9, pod("trainer"), index=1, counters=Counters(pcie_replays=int(minute)), **profiled),
        gpu(0.0, *([] if away else [pod("blip")]), index=2, xid_gauge=79 * (minute > 5)),
        gpu(None, index=3, model="NVIDIA A100", instances=instances, temperature_celsius=99.0),
    ]


def windows_timeline():
    """What `windows.checkpoint` holds."""
    known = facts(owned(pod("hog", uid="1"), "api", team="search"), price_usd_per_hour=4.0)
    return Timeline().feed(known).run(STORED_AT_MINUTE, working_gpus, agent_id="one")
