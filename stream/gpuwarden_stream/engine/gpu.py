"""A physical GPU: its health, power and temperature, and its devices (itself or MIG instances)."""

import math
import re
from collections.abc import Sequence

from gpuwarden_common import xids
from gpuwarden_common.findings import HEALTH_RANK
from gpuwarden_common.health_causes import XID
from gpuwarden_schemas import GpuSample, GpuUsage, Health, HoldingUsage, Load, MigSample
from gpuwarden_stream.engine.config import EngineConfig
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.device_holders import holders_in
from gpuwarden_stream.engine.gpu_models import gpu_model, hot_celsius
from gpuwarden_stream.engine.health import GpuHealth, answers, has_readings, is_loaded
from gpuwarden_stream.engine.holdings import XIDS_KEPT
from gpuwarden_stream.engine.ledger import NANO
from gpuwarden_stream.engine.sample_context import SampleContext
from gpuwarden_stream.engine.stored import Stored, shared, written_often
from gpuwarden_stream.engine.work import working_watts

_MIG_SLICES = 7
_MIG_SLICES_BY_MODEL = {"A30": 4, "RTX PRO 6000": 4, "RTX PRO 5000": 2}
_PROFILE_SLICES = re.compile(r"(\d{1,2})g\.")
_POWER_RATIO_MAX = 1.5
"""A GPU passes its limit only briefly and by less, so a higher reading is a broken sensor's."""
_CLOCK_SMOOTHED_MS = 120_000
_COUNT_MAX = 2**62
_NO_LOAD = Load()


@written_often
class GpuAccount(Stored):
    """The physical GPU's part of the current usage span."""

    power_sum: float = 0.0
    power_count: int = 0
    celsius_sum: float = 0.0
    celsius_count: int = 0
    celsius_peak: float = -273.0
    pcie_replays: int = 0
    xids: tuple[int, ...] = ()
    worst: Health = "OK"


@written_often
class Gpu(Stored):
    uuid: str
    at_ms: int
    health: GpuHealth
    account: GpuAccount
    devices: tuple[Device, ...] = ()
    index: int | None = None
    model: str = ""
    nvlink_island: int | None = None
    own_price_usd: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    energy: int | None = None
    energy_moved_ms: int = 0
    absent_ms: int = 0
    """Observed time for which a source that lists all GPUs has left this one out."""
    removed_instances: tuple[Device, ...] = ()
    """MIG instances that have just disappeared. One that returns soon gets its window back."""
    power_limit_watts: float | None = None
    """The latest that the GPU itself gave."""
    serial: str = ""
    sm_clock_mhz: int | None = None
    """A moving average of the readings under load."""
    pcie_link_width: int | None = None
    """The latest reading under load."""
    unanswered_ms: int | None = None
    """Once it stops answering, the observed time for which other GPUs of its node have answered."""
    clock_reasons_missing: bool = False

    @classmethod
    def new(cls, sample: GpuSample, at_ms: int, config: EngineConfig) -> "Gpu":
        health = GpuHealth(hot_celsius(sample.model, None, config.rules.health))
        gpu = cls(sample.uuid, at_ms, health, GpuAccount(), energy_moved_ms=at_ms)
        gpu.index, gpu.model = sample.index, shared(sample.model)
        return gpu

    @property
    def limit_watts(self) -> float | None:
        return self.power_limit_watts or gpu_model(self.model).power_limit_watts

    def frozen(self, config: EngineConfig) -> bool:
        return self.energy is not None and self.at_ms - self.energy_moved_ms >= config.frozen_ms

    def observe(self, sample: GpuSample, context: SampleContext) -> None:
        if (energy := sample.energy_millijoules or None) != self.energy:
            if energy is not None and self.energy is not None and energy < self.energy // 2:
                self.health.note_reset(context.at_ms)
                context.changed = True
            self.energy_moved_ms = context.at_ms
            if energy is not None or has_readings(sample):
                self.energy = energy
        if (
            sample.index != self.index
            or sample.model != self.model
            or sample.price_usd_per_hour != self.own_price_usd
            or sample.nvlink_island != self.nvlink_island
            or sample.serial != self.serial
        ):
            self._update_identity(sample, context)
        new_xids = (
            None if self.health.unchanged_by(sample) else self._update_health(sample, context)
        )

        if sample.unresponsive or sample.temperature_celsius is None:
            self._track_answers(sample, context)
        elif self.unanswered_ms is not None:
            self.unanswered_ms = None
        if (sample.sm_clock_mhz or sample.pcie_link_width) and is_loaded(sample):
            self._track_speed(sample, context.interval_ms)

        account = self.account
        self.at_ms = context.at_ms
        self.temperature_celsius = celsius = sample.temperature_celsius
        if celsius is not None:
            account.celsius_sum += celsius
            account.celsius_count += 1
            if celsius > account.celsius_peak:
                account.celsius_peak = celsius
        self.clock_reasons_missing = sample.throttle_reasons is None
        self.power_watts = watts = sample.power_watts
        if sample.power_limit_watts != self.power_limit_watts and sample.power_limit_watts:
            self.power_limit_watts = shared(sample.power_limit_watts)
        power_ratio, powered, limit = None, False, self.power_limit_watts or self.limit_watts
        if watts is not None:
            account.power_sum += watts
            account.power_count += 1
            if not limit or 0 < watts < limit * _POWER_RATIO_MAX:
                power_ratio = watts / limit if limit else None
                powered = watts >= working_watts(limit, context.config.rules)

        if not sample.instances and self.devices and self.devices[0].instance is None:
            self._observe_device(self.devices[0], sample, power_ratio, limit, powered, context)
        else:
            if sample.instances:
                # The whole GPU's power says nothing about one MIG instance, unless no instance's
                # counters account for it.
                power_ratio = None
                powered = powered and all(mig.engine_ratio == 0 for mig in sample.instances)
            for device, load in self._match_devices(sample, context):
                self._observe_device(device, load, power_ratio, limit, powered, context)
        if new_xids:
            self._attribute_xids(new_xids)

    def _track_answers(self, sample: GpuSample, context: SampleContext) -> None:
        if answers(sample):
            self.unanswered_ms = None
            return
        # Not every source sets the flag. But a profiler can take the profiling counters away from
        # a healthy GPU, so blanks count only if it gave other readings before.
        gave_readings = self.temperature_celsius is not None or self.power_watts is not None
        if self.unanswered_ms is None and (sample.unresponsive or gave_readings):
            self.unanswered_ms = 0
        context.unanswered = True

    def _track_speed(self, sample: GpuSample, interval_ms: int) -> None:
        self.pcie_link_width = sample.pcie_link_width or self.pcie_link_width
        if (mhz := sample.sm_clock_mhz) and mhz != self.sm_clock_mhz:
            steady = self.sm_clock_mhz or mhz
            weight = interval_ms / _CLOCK_SMOOTHED_MS if interval_ms < _CLOCK_SMOOTHED_MS else 1.0
            step = (mhz - steady) * weight
            # Rounded away from the old value, or small steps would never reach the new one.
            self.sm_clock_mhz = math.ceil(steady + step) if step > 0 else int(steady + step)

    def restart_timeline(self, at_ms: int) -> None:
        """Keep the GPU's health, and start its devices afresh."""
        self.at_ms = self.energy_moved_ms = at_ms - 1
        self.devices = self.removed_instances = ()
        self.health.recovered_ms = min(self.health.recovered_ms, at_ms)
        if self.health.faults is not None:
            self.health.faults.restart_timeline(at_ms)

    def skip_absence(self, at_ms: int) -> None:
        """Book nothing for an absence that began in a usage span that is closed."""
        for device in self.devices:
            device.skip_to(at_ms, observed=False)

    def _observe_device(
        self,
        device: Device,
        load: Load,
        power_ratio: float | None,
        limit_watts: float | None,
        powered: bool,
        context: SampleContext,
    ) -> None:
        at_ms, config = context.at_ms, context.config
        if at_ms - device.at_ms > context.gap_ms:
            device.skip_to(at_ms, observed=False)
        reported = holders_in(device, load, powered, context)
        if reported is not device.reported and reported != device.reported:
            device.skip_to(at_ms, observed=True)
            context.add_rows(device.set_holders(self.uuid, reported, context.lookup(), config))
            context.changed = True
        if device.observe(load, power_ratio, limit_watts, powered, context):
            context.changed = True
        if at_ms >= device.due_ms:
            device.evaluate(config, context.phase_ms, limit_watts, frozen=self.frozen(config))
            context.due = True
            device.share_numbers()
            self.temperature_celsius = shared(self.temperature_celsius)
            self.sm_clock_mhz = shared(self.sm_clock_mhz)
            self.account.celsius_peak = shared(self.account.celsius_peak)

    def _update_identity(self, sample: GpuSample, context: SampleContext) -> None:
        if sample.index is not None:
            self.index = sample.index
        self.serial = sample.serial or self.serial
        if sample.nvlink_island is not None:
            self.nvlink_island = sample.nvlink_island
        if sample.model and sample.model != self.model:
            self.model = shared(sample.model)
            self.health.set_limit(self.model, context.config)
        if sample.price_usd_per_hour != self.own_price_usd and (
            sample.price_usd_per_hour or has_readings(sample)
        ):
            self.own_price_usd = shared(sample.price_usd_per_hour)
            context.reprice = True

    def _update_health(self, sample: GpuSample, context: SampleContext) -> list[int]:
        health, account = self.health, self.account
        before = health.codes
        answered = any(device.activity is not None for device in self.devices) or (
            self.temperature_celsius is not None
        )
        span_ms = min(context.at_ms - self.at_ms, context.steady_ms, context.gap_ms)
        watched_ms = (
            context.steady_ms if answered and context.at_ms - self.at_ms <= context.gap_ms else 0
        )
        width = health.link_width_expected
        new_xids, replays = health.update(
            sample,
            self.model,
            context.at_ms,
            span_ms,
            watched_ms,
            context.config,
        )
        context.link_widened |= health.link_width_expected > width
        context.has_xids |= any(xid in XID for xid in (*new_xids, *sample.old_xids))
        account.pcie_replays = min(account.pcie_replays + replays, _COUNT_MAX)
        account.xids = (*account.xids, *new_xids)[-XIDS_KEPT:]
        account.worst = max(account.worst, health.state, key=HEALTH_RANK.__getitem__)
        context.changed |= bool(new_xids) or health.codes != before
        return new_xids

    def _attribute_xids(self, new_xids: list[int]) -> None:
        # An XID names only the GPU, so with several holders it is unknown which one caused it.
        holdings = [holding for device in self.devices for holding in device.holdings]
        if len(holdings) == 1:
            own = (xid for xid in new_xids if xid in xids.APPLICATION)
            holdings[0].xids = (*holdings[0].xids, *own)[-XIDS_KEPT:]

    def _match_devices(
        self, sample: GpuSample, context: SampleContext
    ) -> Sequence[tuple[Device, Load]]:
        """Match the devices to the sample's MIG instances, or to the whole GPU."""
        if self.devices and not has_readings(sample):
            return [(device, _NO_LOAD) for device in self.devices]
        loads: dict[tuple[int | None, str], Load]
        loads = {(mig.id, mig.profile): mig for mig in sample.instances} or {(None, ""): sample}
        if loads.keys() != {device.key for device in self.devices}:
            self._replace_devices(loads, context)
        return [(device, loads[device.key]) for device in self.devices]

    def _replace_devices(
        self, loads: dict[tuple[int | None, str], Load], context: SampleContext
    ) -> None:
        context.add_rows(self.settle_unused(context.at_ms, context.config))
        known = {
            d.key: d
            for d in self.removed_instances
            if context.at_ms - d.at_ms <= context.config.grace_ms
        }
        for key in known.keys() & loads.keys():
            known[key].skip_to(context.at_ms, observed=False)
        for device in self.devices:
            known[device.key] = device
            if device.key not in loads:
                self._end_device_holdings(device, context)
                context.add_rows(device.close_account(self.uuid))
        for key, load in loads.items():
            if key not in known:
                known[key] = Device.new(key[0], context.at_ms, context.config)
            if isinstance(load, MigSample):
                known[key].profile, known[key].instance_uuid = shared(load.profile), load.uuid
        self.devices = tuple(known.pop(key) for key in loads)
        self.removed_instances = tuple(known.values())
        self._assign_shares()
        context.changed = context.reprice = True

    def _assign_shares(self) -> None:
        """Give each MIG instance its share of the compute slices, or failing that an even one."""
        found = [_PROFILE_SLICES.search(device.profile) for device in self.devices]
        sizes = [int(match[1]) if match and all(found) else 1 for match in found]
        whole = sum(sizes)
        if all(found):
            fewer = (n for name, n in _MIG_SLICES_BY_MODEL.items() if name in self.model)
            whole = max(whole, next(fewer, _MIG_SLICES))
        for device, size in zip(self.devices, sizes, strict=True):
            device.gpu_share = shared(size / whole)

    def set_price(self, usd_from_node: float | None) -> None:
        usd = usd_from_node or self.own_price_usd
        for device in self.devices:
            # Rounded down, so that the devices together never cost more than the node.
            device.set_price(None if usd is None else int(round(usd * NANO, 3) * device.gpu_share))

    def end_holdings(self, context: SampleContext) -> None:
        """End the holdings of a GPU that its source has stopped listing."""
        for device in self.devices:
            if device.holdings:
                self._end_device_holdings(device, context)

    def _end_device_holdings(self, device: Device, context: SampleContext) -> None:
        device.skip_to(context.at_ms, observed=context.at_ms - device.at_ms <= context.gap_ms)
        context.add_rows(device.set_holders(self.uuid, (), context.lookup(), context.config))
        context.changed = True

    def settle_unused(self, now_ms: int | None, config: EngineConfig) -> list[HoldingUsage]:
        devices = (*self.devices, *self.removed_instances)
        return [r for d in devices if d.unused for r in d.settle_unused(self.uuid, now_ms, config)]

    def close_account(self) -> tuple[GpuUsage, list[HoldingUsage]]:
        account, health = self.account, self.health
        self.account = GpuAccount(worst=health.state)
        counted = health.counters is not None and health.counters.pcie_replays is not None
        gpu_usage = GpuUsage(
            uuid=self.uuid,
            index=self.index,
            model=self.model,
            health=max(account.worst, health.state, key=HEALTH_RANK.__getitem__),
            power_watts=_mean(account.power_sum, account.power_count),
            temperature_celsius=_mean(account.celsius_sum, account.celsius_count),
            temperature_peak_celsius=account.celsius_peak if account.celsius_count else None,
            temperature_limit_celsius=health.hot_celsius,
            new_pcie_replays=account.pcie_replays if counted else None,
            counters=health.counters,
            xids=account.xids,
        )
        return gpu_usage, [
            row for device in self.devices for row in device.close_account(self.uuid)
        ]


def _mean(total: float, count: int) -> float | None:
    return round(total * 10 / count) / 10 if count else None
