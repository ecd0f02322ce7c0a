"""The state topic: each node's devices as they are now."""

from typing import Literal

from gpuwarden_schemas._base import NodeRecord, Record, Value
from gpuwarden_schemas.facts import NodeFacts
from gpuwarden_schemas.holders import Holder, Workload

Verdict = Literal["free", "warming", "unknown", "idle", "stalled", "busy"]
Health = Literal["OK", "WARN", "HOT", "CRIT"]
WorkloadClass = Literal[
    "idle",
    "tensor_heavy",
    "tensor",
    "fp64",
    "io",
    "memory_bound",
    "compute_heavy",
    "compute_active",
    "memory_active",
    "busy_low_sm",
    "low_utilization",
    "mixed",
]
Reason = Literal[
    "no_holder",
    "window_filling",
    "too_few_readings",
    "frozen",
    "below_threshold",
    "spinning",
    "stuck_counter",
    "other_work",
    "no_arithmetic",
    "active",
]


class Holding(Record, kw_only=True):
    """A holder of a device. `xids` are the latest errors that its own application caused."""

    holder: Holder
    workload: Workload
    since_ms: int
    team: str = ""
    reapable: bool = False
    xids: tuple[int, ...] = ()


class Means(Record, kw_only=True):
    """Time-weighted means over the window. `power_ratio` is power divided by the power limit.

    `float_ratio` is the busier of the FP32 and FP16 pipes, and `pcie_bytes_per_second` the busier
    direction of the link to the host. `stalled_power_below_ratio` is set for a small card, whose
    bound is higher than the setting of that name.
    """

    activity_ratio: float | None = None
    gpu_util_percent: float | None = None
    sm_ratio: float | None = None
    tensor_ratio: float | None = None
    dram_ratio: float | None = None
    fp64_ratio: float | None = None
    encoder_percent: float | None = None
    decoder_percent: float | None = None
    power_ratio: float | None = None
    observed_ratio: float = 0.0
    float_ratio: float | None = None
    integer_ratio: float | None = None
    pcie_bytes_per_second: float | None = None
    stalled_power_below_ratio: float | None = None


class AppliedPolicy(Value, kw_only=True, frozen=True):
    """The thresholds by which a device is judged."""

    name: str
    idle_below_ratio: float
    window_seconds: float
    warn_after_seconds: float


class DeviceState(Record, kw_only=True):
    """A physical GPU or one MIG instance.

    Health, temperature and power are the physical GPU's, and repeat on each of its instances.
    `activity_ratio` is the window's mean, or the latest reading where there is no window; the other
    readings are the latest. `gpu_share` is the part of the physical GPU that the device is, and
    `price_usd_per_hour` the price of that part. While `holders_stale`, the mapping is unavailable
    and the last known holders are shown. `last_active_at_ms` is the time of the latest sample that
    showed any work. With `activity_missing`, the latest sample had no reading of activity for this
    device.

    `health_codes` are the causes of bad health, the worst first, such as `row_remap_failed` or
    `xid_79`. A code never changes, but new ones may appear. `health_reasons` has a sentence for
    each code, in the same order, and its words may change. With `row_remap_failed`, the GPU stays
    CRIT even after an acknowledgement. `remedy` is the most drastic that a cause calls for:
    restart_job, reset_gpu, reboot or replace. `slowed_by` has the codes of lasting hardware
    slowdowns, and `sm_clock_mhz` is the steady clock under load.

    `stopped_since_ms` is set when a device that had worked for its holder has done no real work for
    about a minute: it is quiet, spins without arithmetic, or no longer answers. It is the time of
    the first such sample. `caveats` are codes for what is a guess, such as `guessed_holder`, or
    cannot be judged for lack of a metric. New codes may appear.
    """

    uuid: str
    verdict: Verdict
    reason: Reason
    verdict_since_ms: int
    health: Health
    gpu_share: float
    samples: int
    index: int | None = None
    instance: int | None = None
    instance_uuid: str = ""
    profile: str = ""
    model: str = ""
    holdings: tuple[Holding, ...] = ()
    holders_stale: bool = False
    activity_missing: bool = False
    policy: AppliedPolicy | None = None
    means: Means | None = None
    activity_ratio: float | None = None
    activity_from: Literal["engine", "gpu_util"] | None = None
    last_active_at_ms: int | None = None
    gpu_util_percent: float | None = None
    real_util_percent: float | None = None
    real_util_estimated: bool = False
    workload_class: WorkloadClass | None = None
    memory_used_mib: float | None = None
    memory_total_mib: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    health_reasons: tuple[str, ...] = ()
    row_remap_failed: bool = False
    nvlink_island: int | None = None
    price_usd_per_hour: float | None = None
    health_codes: tuple[str, ...] = ()
    stopped_since_ms: int | None = None
    remedy: str = ""
    sm_clock_mhz: float | None = None
    slowed_by: tuple[str, ...] = ()
    pcie_link_width: int | None = None
    serial: str = ""
    caveats: tuple[str, ...] = ()


class NodeState(NodeRecord, kw_only=True):
    """One node. It is sent on change, when an idle holding does any work, and once a minute.

    A `silent` node is left out of all totals, and its devices are as last seen. A removed node is
    silent too. `sampled_at_ms` is absent until the first sample. `offset` is the last telemetry
    offset that this state includes: drop a record whose offset is below the one you have for its
    key. `open_findings` has the ids of the node's open findings. A finding that it omits is
    resolved, unless the finding's own offset is higher than this one. It is `replayed` if its
    latest sample was, and `hold_ms` is that sample's too.
    """

    offset: int
    sampled_at_ms: int | None = None
    interval_ms: int | None = None
    source: str = ""
    silent: bool = False
    devices: tuple[DeviceState, ...] = ()
    facts: NodeFacts | None = None
    open_findings: tuple[str, ...] = ()
    replayed: bool = False
    hold_ms: int = 0
