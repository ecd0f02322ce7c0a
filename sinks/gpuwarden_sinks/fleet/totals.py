"""Counts and hourly costs of a set of devices. Every report takes them from here."""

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
    idle_priced = idle > idle_unpriced if idle else priced
    return Totals(
        devices=count,
        allocated=allocated,
        idle=idle,
        idle_ratio=idle / allocated if allocated else 0.0,
        unpriced=unpriced,
        idle_unpriced=idle_unpriced,
        cost_usd_per_hour=round(cost, 6) if priced else None,
        idle_cost_usd_per_hour=round(idle_cost, 6) if idle_priced else None,
    )
