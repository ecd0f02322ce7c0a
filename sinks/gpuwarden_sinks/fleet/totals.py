"""Counts and hourly costs of a set of devices, and the rule for when waste has a known cost."""

from collections.abc import Iterable

from msgspec import Struct

from gpuwarden_schemas import DeviceState


class Totals(Struct):
    """A cost is None when every device that it covers is unpriced."""

    devices: int
    allocated: int
    idle: int
    idle_ratio: float
    unpriced: int
    idle_unpriced: int
    cost_usd_per_hour: float | None
    idle_cost_usd_per_hour: float | None


def waste_cost_usd(
    priced_usd: float, *, any_waste: bool, any_waste_priced: bool, any_priced: bool
) -> float | None:
    """Return the cost of one kind of waste, such as idle time, or None where it is unknown.

    `priced_usd` is the cost of the waste that has a price. Waste with no price at all is unknown,
    not free. No waste costs 0, but only where some device or GPU time has a price.
    """
    known = any_waste_priced if any_waste else any_priced
    return round(priced_usd, 6) if known else None


def totals(devices: Iterable[DeviceState]) -> Totals:
    count = allocated = idle = unpriced = idle_unpriced = 0
    cost = idle_cost = 0.0
    for device in devices:
        is_idle = device.verdict == "idle"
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
    )
