"""A node's state as it is published."""

from collections.abc import Iterator

from gpuwarden_common import caveats
from gpuwarden_common.health_causes import REMAP_FAILED
from gpuwarden_schemas import AppliedPolicy, DeviceState, Holding, Means, NodeState
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.holdings import UNKNOWN
from gpuwarden_stream.engine.ledger import NANO
from gpuwarden_stream.engine.node import Node
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.engine.work import hung_below_ratio


def node_state(node: Node, offset: int, rules: Rules) -> NodeState:
    return NodeState(
        cluster=node.cluster,
        node=node.name,
        offset=offset,
        sampled_at_ms=node.at_ms,
        interval_ms=node.interval_ms or None,
        source=node.source,
        replayed=node.replayed,
        hold_ms=node.hold_ms,
        silent=node.silent,
        devices=tuple([_device_state(gpu, device, rules) for gpu, device in node.devices()]),
        facts=node.facts(),
        open_findings=tuple([entry.finding.id for entry in node.findings.entries.values()]),
    )


def _device_state(gpu: Gpu, device: Device, rules: Rules) -> DeviceState:
    assessment, thresholds = device.assessment, device.thresholds
    state = DeviceState(
        uuid=gpu.uuid,
        index=gpu.index,
        model=gpu.model,
        health=gpu.health.state,
        temperature_celsius=gpu.temperature_celsius,
        power_watts=gpu.power_watts,
        nvlink_island=gpu.nvlink_island,
        serial=gpu.serial,
        sm_clock_mhz=gpu.sm_clock_mhz,
        pcie_link_width=gpu.pcie_link_width,
        instance=device.instance,
        instance_uuid=device.instance_uuid,
        profile=device.profile,
        gpu_share=device.gpu_share,
        price_usd_per_hour=None if device.price_nano is None else device.price_nano / NANO,
        samples=device.earlier_samples + device.account.samples,
        verdict=assessment.verdict,
        reason=assessment.reason,
        verdict_since_ms=assessment.verdict_since_ms,
        last_active_at_ms=assessment.last_active_ms,
        holders_stale=device.holders_stale,
        activity_missing=device.activity is None,
        activity_ratio=device.activity,
        gpu_util_percent=device.gpu_util_percent,
        real_util_estimated=device.real_util_estimated,
        workload_class=device.workload_class,
        memory_used_mib=device.memory_used_mib,
        memory_total_mib=device.memory_total_mib,
    )
    if codes := gpu.health.codes:
        state.health_codes, state.health_reasons = codes, gpu.health.sentences()
        state.row_remap_failed = REMAP_FAILED in codes
        state.remedy, state.slowed_by = gpu.health.remedy, gpu.health.slowed_by
    if device.real_util is not None:
        state.real_util_percent = int(device.real_util * 10_000 + 0.5) / 100
    if device.holdings:
        state.holdings = tuple(
            Holding(
                holder=holding.holder,
                workload=holding.workload,
                since_ms=holding.since_ms,
                team=holding.team,
                reapable=holding.reapable,
                xids=holding.xids,
            )
            for holding in device.holdings
        )
        state.policy = AppliedPolicy(
            name=thresholds.name,
            idle_below_ratio=thresholds.idle_below_ratio,
            window_seconds=thresholds.window_ms / 1000,
            warn_after_seconds=thresholds.idle_warn_after_ms / 1000,
        )
    if assessment.window:
        state.means = _means(window.Averages(assessment.window), thresholds.window_ms)
        state.activity_ratio = state.means.activity_ratio
        if (bound := hung_below_ratio(gpu.limit_watts, rules)) != rules.stalled_power_below_ratio:
            state.means.stalled_power_below_ratio = round(bound, 3)
    if state.activity_ratio is not None:
        state.activity_from = "engine" if device.from_engine else "gpu_util"
    if (progress := assessment.progress) is not None and progress.stopped:
        state.stopped_since_ms = progress.quiet_since_ms
    state.caveats = tuple(_caveats(gpu, device, state))
    return state


def _caveats(gpu: Gpu, device: Device, state: DeviceState) -> Iterator[str]:
    if device.reported == UNKNOWN:
        yield caveats.GUESSED_HOLDER
    if state.activity_ratio is None:
        yield caveats.NO_ACTIVITY
    elif (means := state.means) is not None:
        if means.tensor_ratio is None or means.dram_ratio is None:
            yield caveats.NO_PROFILING
        elif means.float_ratio is None or means.integer_ratio is None:
            yield caveats.NO_PIPES
        if means.power_ratio is None:
            yield caveats.NO_POWER
        if means.pcie_bytes_per_second is None:
            yield caveats.NO_TRANSFERS
    if gpu.temperature_celsius is None:
        yield caveats.NO_TEMPERATURE
    if gpu.clock_reasons_missing:
        yield caveats.NO_CLOCK_REASONS
    if (counters := gpu.health.counters) is None or counters.ecc_uncorrected_volatile is None:
        yield caveats.NO_ECC


def _means(means: window.Averages, window_ms: int) -> Means:
    activity, util, sm, tensor, dram, fp64, encoder, decoder, power, *rest = means.all_shown()
    _, floats, integer, transfer, _ = rest
    return Means(
        activity_ratio=activity,
        gpu_util_percent=util,
        sm_ratio=sm,
        tensor_ratio=tensor,
        dram_ratio=dram,
        fp64_ratio=fp64,
        encoder_percent=encoder,
        decoder_percent=decoder,
        power_ratio=power,
        float_ratio=floats,
        integer_ratio=integer,
        pcie_bytes_per_second=transfer,
        observed_ratio=min(means.observed_ms * 1000 // window_ms, 1000) / 1000,
    )
