"""The usage topic: how each device was used, and what that cost."""

from gpuwarden_schemas._base import NodeRecord, Record
from gpuwarden_schemas.facts import JobOutcome
from gpuwarden_schemas.holders import Holder, Workload
from gpuwarden_schemas.samples import Counters
from gpuwarden_schemas.state import Health, Verdict, WorkloadClass


class HoldingUsage(Record, kw_only=True):
    """One holder's use of one device, or with no `holder` the time that the device was free.

    The `sharers` of a device split `verdict_ms`, `class_ms`, `unpriced_ms` and `cost_nano_usd`
    evenly, so those add up across records. GPU time is device time multiplied by `gpu_share`.
    `samples` and the readings are the whole device's; readings are means unless named `peak`.

    `reclassified_ms` and `reclassified_nano_usd` name waste that became known only afterwards, by
    cause, and are split among sharers too. The cause `never_used` is the time of a holder that
    ended before its first verdict without having worked. That time stays booked as `warming`, in
    this span or earlier ones, so a row may have nothing in `verdict_ms`. New causes may appear.
    """

    uuid: str
    gpu_share: float
    samples: int
    verdict_ms: dict[Verdict, int]
    cost_nano_usd: dict[Verdict, int] = {}
    unpriced_ms: int = 0
    sharers: int = 1
    class_ms: dict[WorkloadClass, int] = {}
    instance: int | None = None
    profile: str = ""
    holder: Holder | None = None
    workload: Workload | None = None
    team: str = ""
    activity_ratio: float | None = None
    activity_peak_ratio: float | None = None
    gpu_util_percent: float | None = None
    sm_ratio: float | None = None
    tensor_ratio: float | None = None
    dram_ratio: float | None = None
    fp64_ratio: float | None = None
    real_util_percent: float | None = None
    memory_used_mib: float | None = None
    memory_peak_mib: float | None = None
    memory_total_mib: float | None = None
    process_count: int | None = None
    reclassified_ms: dict[str, int] = {}
    reclassified_nano_usd: dict[str, int] = {}


class GpuUsage(Record, kw_only=True):
    """One physical GPU over the span: its worst health, last counters and new errors."""

    uuid: str
    health: Health
    index: int | None = None
    model: str = ""
    power_watts: float | None = None
    temperature_celsius: float | None = None
    temperature_peak_celsius: float | None = None
    temperature_limit_celsius: float | None = None
    new_pcie_replays: int | None = None
    counters: Counters | None = None
    xids: tuple[int, ...] = ()


class NodeUsage(NodeRecord, kw_only=True, tag="usage"):
    """One node from `from_ms` to `to_ms`, about five minutes.

    A node's spans never overlap, and a replay repeats them. Count each key and `from_ms` once.
    """

    from_ms: int
    to_ms: int
    offset: int
    source: str
    gpus: tuple[GpuUsage, ...]
    holdings: tuple[HoldingUsage, ...]


Usage = NodeUsage | JobOutcome
