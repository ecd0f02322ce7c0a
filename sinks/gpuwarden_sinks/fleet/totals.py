"""Counts and hourly costs of a set of devices, and the rule for when waste has a known cost."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Final

from msgspec import Struct

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import DeviceState, NodeState, Verdict
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.waste import LIVE_CAUSES, StoppedDevices, verdict_cause

DEVICE: Final = 720_720
"""The units in one device. Any number of holders up to 16 divides it evenly."""
DOLLAR: Final = 10**12

Use = tuple[Verdict, str | None]
"""A verdict, and the cause of waste if there is one."""
Likeness = tuple[Verdict, str | None, float | None]
"""A use and a price, which is all that totals need of a device."""


class WasteSum(Struct):
    """The waste of one cause, or of all, over a period."""

    gpu_hours: float
    cost_usd: float | None

    @classmethod
    def of(cls, gpu_ms: float, nano_usd: float, *, any_priced: bool) -> "WasteSum":
        """Prices are above 0, so time that cost nothing had no price."""
        gpu_hours = round(gpu_ms / HOUR_MS, 6) or 0.0
        cost_usd = waste_cost_usd(
            nano_usd / 1e9,
            any_waste=gpu_hours > 0,
            any_waste_priced=nano_usd > 0,
            any_priced=any_priced,
        )
        return cls(gpu_hours, cost_usd)


class WasteRate(Struct):
    """The waste of one cause now."""

    devices: int = 0
    cost_usd_per_hour: float | None = None


class Totals(Struct):
    """A cost is None when every device that it covers is unpriced.

    `idle` counts the verdict. `wasted` counts each device once, under one of `waste_by_cause`.
    """

    devices: int
    allocated: int
    idle: int
    idle_ratio: float
    unpriced: int
    idle_unpriced: int
    cost_usd_per_hour: float | None
    idle_cost_usd_per_hour: float | None
    wasted: int = 0
    wasted_unpriced: int = 0
    waste_cost_usd_per_hour: float | None = None
    waste_by_cause: dict[str, WasteRate] = {}


def priced_sum(costs: Iterable[float | None]) -> float | None:
    """Return the sum of the costs that are known, or None if none is."""
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 6) if known else None


def waste_cost_usd(
    priced_usd: float, *, any_waste: bool, any_waste_priced: bool, any_priced: bool
) -> float | None:
    """Return the cost of one kind of waste, such as idle time, or None where it is unknown.

    `priced_usd` is the cost of the waste that has a price. Waste with no price at all is unknown,
    not free. No waste costs 0, but only where some device or GPU time has a price.
    """
    known = any_waste_priced if any_waste else any_priced
    return round(float(priced_usd), 6) if known else None


class Tally:
    """Devices and their hourly cost, by use. A shared device is split evenly among holders."""

    __slots__ = ("cost", "units", "unpriced")

    def __init__(self) -> None:
        self.units: dict[Use, int] = {}
        self.unpriced: dict[Use, int] = {}
        self.cost: dict[Use, int] = {}

    def add(self, use: Use, units: int, cost: int | None) -> None:
        _add(self.units, use, units)
        if cost is None:
            _add(self.unpriced, use, units)
        else:
            _add(self.cost, use, cost)

    def merge(self, other: "Tally") -> None:
        pairs = (self.units, other.units), (self.unpriced, other.unpriced), (self.cost, other.cost)
        for mine, theirs in pairs:
            for use, amount in theirs.items():
                _add(mine, use, amount)

    def devices(self, verdict: Verdict) -> float:
        return round(_of_verdict(self.units, verdict) / DEVICE, 4)

    def unpriced_devices(self, verdict: Verdict) -> float:
        return round(_of_verdict(self.unpriced, verdict) / DEVICE, 4)

    def wasted_devices(self, *causes: str) -> float:
        return round(_of_causes(self.units, *causes) / DEVICE, 4)

    @property
    def size(self) -> int:
        return sum(self.units.values())

    @property
    def waste(self) -> tuple[int, int]:
        """What ranks workloads: the cost, then the count, of wasted devices."""
        return _of_causes(self.cost, *LIVE_CAUSES), _of_causes(self.units, *LIVE_CAUSES)

    @property
    def idle_ratio(self) -> float:
        allocated = self.size - _of_verdict(self.units, "free")
        return _of_verdict(self.units, "idle") / allocated if allocated else 0.0

    @property
    def cost_usd_per_hour(self) -> float | None:
        if self.units == self.unpriced:
            return None
        return round(sum(self.cost.values()) / DOLLAR, 6)

    @property
    def idle_cost_usd_per_hour(self) -> float | None:
        return self._cost_of(lambda amounts: _of_verdict(amounts, "idle"))

    def waste_cost_usd_per_hour(self, *causes: str) -> float | None:
        return self._cost_of(lambda amounts: _of_causes(amounts, *causes))

    def _cost_of(self, part: Callable[[dict[Use, int]], int]) -> float | None:
        units = part(self.units)
        return waste_cost_usd(
            part(self.cost) / DOLLAR,
            any_waste=units > 0,
            any_waste_priced=units > part(self.unpriced),
            any_priced=self.units != self.unpriced,
        )


def _of_verdict(amounts: dict[Use, int], verdict: Verdict) -> int:
    return sum(amount for use, amount in amounts.items() if use[0] == verdict)


def _of_causes(amounts: dict[Use, int], *causes: str) -> int:
    return sum(amount for use, amount in amounts.items() if use[1] in causes)


def _add(amounts: dict[Use, int], use: Use, amount: int) -> None:
    if total := amounts.get(use, 0) + amount:
        amounts[use] = total
    else:
        amounts.pop(use, None)


def totals(devices: Iterable[DeviceState]) -> Totals:
    """Only the verdicts say why a device is wasted."""
    return summed(Counter(likeness(device, verdict_cause(device)) for device in devices))


def likeness(device: DeviceState, cause: str | None) -> Likeness:
    return device.verdict, cause, device.price_usd_per_hour


def summed(alike: Counter[Likeness]) -> Totals:
    tally = Tally()
    for (verdict, cause, price), count in alike.items():
        cost = None if price is None else count * round(price * DOLLAR)
        tally.add((verdict, cause), count * DEVICE, cost)
    return Totals(
        devices=alike.total(),
        allocated=alike.total() - round(tally.devices("free")),
        idle=round(tally.devices("idle")),
        idle_ratio=tally.idle_ratio,
        unpriced=sum(tally.unpriced.values()) // DEVICE,
        idle_unpriced=round(tally.unpriced_devices("idle")),
        cost_usd_per_hour=tally.cost_usd_per_hour,
        idle_cost_usd_per_hour=tally.idle_cost_usd_per_hour,
        wasted=round(tally.wasted_devices(*LIVE_CAUSES)),
        wasted_unpriced=sum(units for (_, cause), units in tally.unpriced.items() if cause)
        // DEVICE,
        waste_cost_usd_per_hour=tally.waste_cost_usd_per_hour(*LIVE_CAUSES),
        waste_by_cause={
            c: WasteRate(round(tally.wasted_devices(c)), tally.waste_cost_usd_per_hour(c))
            for c in LIVE_CAUSES
        },
    )


def totals_of(fleet: Fleet, located: Iterable[tuple[NodeState, DeviceState]]) -> Totals:
    """Return the totals of some of a fleet's devices. Those of silent nodes do not count."""
    counted, stopped = [each for each in located if not each[0].silent], StoppedDevices(fleet)
    return summed(
        Counter(likeness(device, stopped.cause(node, device)) for node, device in counted)
    )
