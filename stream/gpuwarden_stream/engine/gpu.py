"""A physical GPU: what counts once however it is divided, and the devices that it is."""

import re
from collections.abc import Sequence
from typing import Protocol

from gpuwarden_common.findings import HEALTH_RANK
from gpuwarden_schemas import GpuSample, GpuUsage, Health, HoldingUsage, Load, MigSample
from gpuwarden_stream.engine import xids
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.health import Vitals, answers
from gpuwarden_stream.engine.holdings import XIDS_KEPT, HolderLookup
from gpuwarden_stream.engine.ledger import NANO
from gpuwarden_stream.engine.stored import Stored, shared, written_often
from gpuwarden_stream.engine.tuning import Tuning

_MIG_SLICES = 7
_MIG_SLICES_BY_MODEL = {"A30": 4, "RTX PRO 6000": 4, "RTX PRO 5000": 2}
_PROFILE_SLICES = re.compile(r"(\d{1,2})g\.")
_POWER_RATIO_MAX = 2.0
_NO_LOAD = Load()


class Round(Protocol):
    """One node sample on its way through the node's GPUs, and what it has changed so far."""

    tuning: Tuning
    at_ms: int
    gap_ms: int
    interval_ms: int
    steady_ms: int
    phase_ms: int
    changed: bool
    reprice: bool

    def owners(self) -> HolderLookup: ...
    def keep(self, usage: list[HoldingUsage]) -> None: ...


@written_often
class GpuAccount(Stored):
    """The board's part of the current usage span."""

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
    vitals: Vitals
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
    parked: tuple[Device, ...] = ()
    """MIG instances that have just gone. One that was only missed gets its window back."""

    @classmethod
    def new(cls, sample: GpuSample, at_ms: int, tuning: Tuning) -> "Gpu":
        vitals = Vitals(tuning.hot_celsius(sample.model))
        return cls(sample.uuid, at_ms, vitals, GpuAccount(), energy_moved_ms=at_ms)

    def frozen(self, tuning: Tuning) -> bool:
        return self.energy is not None and self.at_ms - self.energy_moved_ms >= tuning.frozen_ms

    def observe(self, sample: GpuSample, now: Round) -> None:
        if (energy := sample.energy_millijoules or None) != self.energy:
            if energy is not None and self.energy is not None and energy < self.energy // 2:
                self.vitals.saw_reset()
                now.changed = True
            self.energy_moved_ms = now.at_ms
            if energy is not None or answers(sample):
                self.energy = energy
        if (
            sample.index != self.index
            or sample.model != self.model
            or sample.price_usd_per_hour != self.own_price_usd
            or sample.nvlink_island != self.nvlink_island
        ):
            self._identify(sample, now)
        new_xids = None if self.vitals.unchanged_by(sample) else self._examine(sample, now)

        account = self.account
        self.at_ms = now.at_ms
        self.temperature_celsius = celsius = sample.temperature_celsius
        if celsius is not None:
            account.celsius_sum += celsius
            account.celsius_count += 1
            if celsius > account.celsius_peak:
                account.celsius_peak = celsius
        self.power_watts = watts = sample.power_watts
        power_ratio = None
        if watts is not None:
            account.power_sum += watts
            account.power_count += 1
            if sample.power_limit_watts and watts < sample.power_limit_watts * _POWER_RATIO_MAX:
                power_ratio = watts / sample.power_limit_watts

        if not sample.instances and self.devices and self.devices[0].instance is None:
            self._observe_device(self.devices[0], sample, power_ratio, now)
        else:
            for device, load in self._divide(sample, now):
                # The board's power says nothing about one MIG instance.
                self._observe_device(device, load, None if sample.instances else power_ratio, now)
        if new_xids:
            self._blame_holder(new_xids)

    def _observe_device(
        self, device: Device, load: Load, power_ratio: float | None, now: Round
    ) -> None:
        at_ms, tuning = now.at_ms, now.tuning
        if at_ms - device.at_ms > now.gap_ms:
            device.skip_to(at_ms, observed=False)
        if (named := load.holders or device.holders_in(load, tuning)) != device.named:
            device.skip_to(at_ms, observed=True)
            now.keep(device.set_holders(self.uuid, named, now.owners(), tuning))
            now.changed = True
        if device.read(load, at_ms, now.interval_ms, power_ratio, tuning):
            now.changed = True
        if at_ms >= device.due_ms:
            device.settle(tuning, now.phase_ms, frozen=self.frozen(tuning))
            now.changed = True

    def _identify(self, sample: GpuSample, now: Round) -> None:
        if sample.index is not None:
            self.index = sample.index
        if sample.nvlink_island is not None:
            self.nvlink_island = sample.nvlink_island
        if sample.model and sample.model != self.model:
            self.model = shared(sample.model)
            self.vitals.set_limit(self.model, now.tuning)
        if sample.price_usd_per_hour != self.own_price_usd and (
            sample.price_usd_per_hour or answers(sample)
        ):
            self.own_price_usd = shared(sample.price_usd_per_hour)
            now.reprice = True

    def _examine(self, sample: GpuSample, now: Round) -> list[int]:
        vitals, account = self.vitals, self.account
        before = vitals.codes
        answered = any(device.activity is not None for device in self.devices) or (
            self.temperature_celsius is not None
        )
        watched_ms = now.steady_ms if answered and now.at_ms - self.at_ms <= now.gap_ms else 0
        new_xids, replays = vitals.examine(sample, self.model, now.at_ms, watched_ms, now.tuning)
        account.pcie_replays += replays
        account.xids = (*account.xids, *new_xids)[-XIDS_KEPT:]
        account.worst = max(account.worst, vitals.health, key=HEALTH_RANK.__getitem__)
        now.changed |= bool(new_xids) or vitals.codes != before
        return new_xids

    def _blame_holder(self, new_xids: list[int]) -> None:
        # An XID names the board, so with several holders nobody knows whose it was.
        holds = [hold for device in self.devices for hold in device.holds]
        if len(holds) == 1:
            own = (xid for xid in new_xids if xid in xids.APPLICATION)
            holds[0].xids = (*holds[0].xids, *own)[-XIDS_KEPT:]

    def _divide(self, sample: GpuSample, now: Round) -> Sequence[tuple[Device, Load]]:
        """Match the devices to the sample's MIG instances, or to the whole GPU."""
        if self.devices and not answers(sample):
            return [(device, _NO_LOAD) for device in self.devices]
        loads: dict[tuple[int | None, str], Load]
        loads = {(mig.id, mig.profile): mig for mig in sample.instances} or {(None, ""): sample}
        if loads.keys() != {device.key for device in self.devices}:
            self._rearrange(loads, now)
        return [(device, loads[device.key]) for device in self.devices]

    def _rearrange(self, loads: dict[tuple[int | None, str], Load], now: Round) -> None:
        known = {d.key: d for d in self.parked if now.at_ms - d.at_ms <= now.tuning.grace_ms}
        for key in known.keys() & loads.keys():
            known[key].skip_to(now.at_ms, observed=False)
        for device in self.devices:
            known[device.key] = device
            if device.key not in loads:
                self._vacate(device, now)
                now.keep(device.close_account(self.uuid))
        for key, load in loads.items():
            if key not in known:
                known[key] = Device.new(key[0], now.at_ms, now.tuning)
            if isinstance(load, MigSample):
                known[key].profile, known[key].instance_uuid = shared(load.profile), load.uuid
        self.devices = tuple(known.pop(key) for key in loads)
        self.parked = tuple(known.values())
        self._share_out()
        now.changed = now.reprice = True

    def _share_out(self) -> None:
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

    def vacate(self, now: Round) -> None:
        """End the holdings of a GPU that its source has stopped listing."""
        for device in self.devices:
            if device.holds:
                self._vacate(device, now)

    def _vacate(self, device: Device, now: Round) -> None:
        device.skip_to(now.at_ms, observed=now.at_ms - device.at_ms <= now.gap_ms)
        now.keep(device.set_holders(self.uuid, (), now.owners(), now.tuning))
        now.changed = True

    def close_account(self) -> tuple[GpuUsage, list[HoldingUsage]]:
        account, vitals = self.account, self.vitals
        self.account = GpuAccount(worst=vitals.health)
        counted = vitals.counters is not None and vitals.counters.pcie_replays is not None
        board = GpuUsage(
            uuid=self.uuid,
            index=self.index,
            model=self.model,
            health=max(account.worst, vitals.health, key=HEALTH_RANK.__getitem__),
            power_watts=_mean(account.power_sum, account.power_count),
            temperature_celsius=_mean(account.celsius_sum, account.celsius_count),
            temperature_peak_celsius=account.celsius_peak if account.celsius_count else None,
            temperature_limit_celsius=vitals.hot_celsius,
            new_pcie_replays=account.pcie_replays if counted else None,
            counters=vitals.counters,
            xids=account.xids,
        )
        return board, [row for device in self.devices for row in device.close_account(self.uuid)]


def _mean(total: float, count: int) -> float | None:
    return round(total * 10 / count) / 10 if count else None
