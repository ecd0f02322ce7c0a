"""Counts and hourly costs of a set of devices, and the rule for when waste has a known cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import DeviceState, NodeState
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.waste import LIVE_CAUSES, StoppedDevices, verdict_cause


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


def waste_cost_usd(
    priced_usd: float, *, any_waste: bool, any_waste_priced: bool, any_priced: bool
) -> float | None:
    """Return the cost of one kind of waste, such as idle time, or None where it is unknown.

    `priced_usd` is the cost of the waste that has a price. Waste with no price at all is unknown,
    not free. No waste costs 0, but only where some device or GPU time has a price.
    """
    known = any_waste_priced if any_waste else any_priced
    return round(float(priced_usd), 6) if known else None


def totals(devices: Iterable[DeviceState], causes: Sequence[str | None] | None = None) -> Totals:
    """`causes` says why each device is wasted. Without it, only the verdicts do."""
    count = allocated = idle = unpriced = idle_unpriced = 0
    cost = idle_cost = 0.0
    wasted: Counter[str] = Counter()
    prices: defaultdict[str, list[float]] = defaultdict(list)
    for device in devices:
        is_idle = device.verdict == "idle"
        if cause := verdict_cause(device) if causes is None else causes[count]:
            wasted[cause] += 1
            if device.price_usd_per_hour is not None:
                prices[cause].append(device.price_usd_per_hour)
        count += 1
        allocated += device.verdict != "free"
        idle += is_idle
        if device.price_usd_per_hour is None:
            unpriced += 1
            idle_unpriced += is_idle
        else:
            cost += device.price_usd_per_hour
            idle_cost += device.price_usd_per_hour * is_idle
    priced = count > unpriced

    def hourly(*of: str) -> float | None:
        return waste_cost_usd(
            sum(sum(prices[cause]) for cause in of),
            any_waste=any(wasted[cause] for cause in of),
            any_waste_priced=any(prices[cause] for cause in of),
            any_priced=priced,
        )

    return Totals(
        devices=count,
        allocated=allocated,
        idle=idle,
        idle_ratio=idle / allocated if allocated else 0.0,
        unpriced=unpriced,
        idle_unpriced=idle_unpriced,
        cost_usd_per_hour=round(cost, 6) if priced else None,
        idle_cost_usd_per_hour=waste_cost_usd(
            idle_cost, any_waste=idle > 0, any_waste_priced=idle > idle_unpriced, any_priced=priced
        ),
        wasted=wasted.total(),
        wasted_unpriced=wasted.total() - sum(map(len, prices.values())),
        waste_cost_usd_per_hour=hourly(*LIVE_CAUSES),
        waste_by_cause={cause: WasteRate(wasted[cause], hourly(cause)) for cause in LIVE_CAUSES},
    )


def totals_of(fleet: Fleet, located: Iterable[tuple[NodeState, DeviceState]]) -> Totals:
    """Return the totals of some of a fleet's devices. Those of silent nodes do not count."""
    counted, stopped = [each for each in located if not each[0].silent], StoppedDevices(fleet)
    return totals((device for _, device in counted), [stopped.cause(*each) for each in counted])
