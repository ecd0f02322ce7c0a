"""Readings from one node's GPUs. A missing reading is None, never zero."""

from typing import Annotated

from msgspec import Meta

from gpuwarden_schemas._base import (
    GPUS_PER_NODE_MAX,
    HEARTBEAT_MS,
    HOLDERS_PER_DEVICE_MAX,
    INSTANCES_PER_GPU_MAX,
    Amount,
    Count,
    Name,
    NodeRecord,
    Percent,
    Price,
    Ratio,
    Record,
    Text,
    TimeMs,
    Value,
)
from gpuwarden_schemas.holders import Holder

Celsius = Annotated[float, Meta(ge=-100, le=300)]


class Load(Record, kw_only=True):
    """What a device is doing, and for whom.

    `holders` is empty when there is none, and absent when the mapping is unavailable. With
    `services_only`, the memory in use is a display server's or a daemon's, and implies no holder.
    """

    engine_ratio: Ratio | None = None
    sm_ratio: Ratio | None = None
    tensor_ratio: Ratio | None = None
    dram_ratio: Ratio | None = None
    fp64_ratio: Ratio | None = None
    gpu_util_percent: Percent | None = None
    encoder_percent: Percent | None = None
    decoder_percent: Percent | None = None
    pcie_tx_bytes_per_second: Amount | None = None
    pcie_rx_bytes_per_second: Amount | None = None
    memory_used_mib: Amount | None = None
    memory_total_mib: Amount | None = None
    process_count: Count | None = None
    holders: Annotated[tuple[Holder, ...], Meta(max_length=HOLDERS_PER_DEVICE_MAX)] | None = None
    services_only: bool = False
    fp32_ratio: Ratio | None = None
    fp16_ratio: Ratio | None = None
    integer_ratio: Ratio | None = None


class MigSample(Load, kw_only=True):
    """One MIG instance. `id` is NVML's GPU instance id, and `profile` a name such as 1g.10gb."""

    id: Count
    profile: Text = ""
    uuid: Text = ""


class Counters(Value, kw_only=True, frozen=True):
    """Hardware error counters and flags, as the driver gives them."""

    pcie_replays: Count | None = None
    ecc_corrected_volatile: Count | None = None
    ecc_uncorrected_volatile: Count | None = None
    ecc_corrected_lifetime: Count | None = None
    ecc_uncorrected_lifetime: Count | None = None
    rows_remapped_corrected: Count | None = None
    rows_remapped_uncorrected: Count | None = None
    row_remap_pending: bool | None = None
    row_remap_failed: bool | None = None
    pages_retired_corrected: Count | None = None
    pages_retired_uncorrected: Count | None = None
    page_retirement_pending: bool | None = None


class GpuSample(Load, kw_only=True):
    """One physical GPU. With `instances`, those are the devices and its own load is ignored.

    A GPU that did not answer in time, or gave only errors, is listed as `unresponsive`. `xids` are
    the events since the last sample, each counted once, and `old_xids` are events of unknown age.
    `xid_gauge` is DCGM's latest XID, which stays until the next one. `recovery_action` is what the
    driver asks for: none, reset, reboot, drain_p2p or drain_and_reset; it is empty if it was not
    read. GPUs that reach each other over NVLink share an `nvlink_island`, and `nvlinks_up` counts
    the active links. `price_usd_per_hour` is used only if the node's facts have no price.
    """

    uuid: Name
    index: Count | None = None
    model: Text = ""
    power_watts: Amount | None = None
    power_limit_watts: Amount | None = None
    energy_millijoules: Count | None = None
    temperature_celsius: Celsius | None = None
    slowdown_celsius: Celsius | None = None
    throttle_reasons: Count | None = None
    counters: Counters | None = None
    xids: Annotated[tuple[Count, ...], Meta(max_length=256)] = ()
    xid_gauge: Count | None = None
    lost: bool = False
    nvlink_island: Count | None = None
    price_usd_per_hour: Price | None = None
    instances: Annotated[tuple[MigSample, ...], Meta(max_length=INSTANCES_PER_GPU_MAX)] = ()
    unresponsive: bool = False
    recovery_action: Text = ""
    pcie_link_width: Count | None = None
    pcie_link_width_max: Count | None = None
    nvlinks_up: Count | None = None
    sm_clock_mhz: Amount | None = None
    sm_clock_max_mhz: Amount | None = None
    memory_reserved_mib: Amount | None = None
    old_xids: Annotated[tuple[Count, ...], Meta(max_length=256)] = ()
    serial: Text = ""


class NodeSample(NodeRecord, kw_only=True, tag="sample"):
    """All of a node's GPUs at one moment.

    `sent_at_ms` is the agent's clock when it sent the message. It tells a wrong clock from a
    buffered sample, and recordings leave it out. `agent_id` is new for each agent process. Only
    with `lists_all_gpus` is every absent GPU lost. A `replayed` sample comes from a
    recording, and nothing is stopped or quarantined because of it.

    With `catching_up`, the sender has later samples to come, and the node's open findings wait for
    them. A message with a `source_problem`, even an empty one, is no reading: it repeats the last
    sample's time, and says that Prometheus is late and the node not silent. Its text is a finding.

    `hold_ms` is how long the agent may keep a later sample, to send it with others. Samples with
    news, such as a fault, are not kept.
    """

    at_ms: TimeMs
    interval_ms: Annotated[int, Meta(ge=1, le=86_400_000)]
    source: Name
    gpus: Annotated[tuple[GpuSample, ...], Meta(max_length=GPUS_PER_NODE_MAX)]
    sent_at_ms: TimeMs | None = None
    agent_id: Text = ""
    lists_all_gpus: bool = False
    catching_up: bool = False
    source_problem: Text | None = None
    replayed: bool = False
    hold_ms: Annotated[int, Meta(ge=0, le=HEARTBEAT_MS)] = 0
