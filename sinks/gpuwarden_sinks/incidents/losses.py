"""Adds up the GPUs that an incident put out of work, and what that cost."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import Fault, Incident
from gpuwarden_sinks.fleet.totals import priced_sum
from gpuwarden_sinks.incidents.victims import OPEN_END_MS


class _Span(NamedTuple):
    from_ms: int
    to_ms: int
    gpus: float
    usd_per_hour: float | None


def with_losses(incident: Incident) -> Incident:
    """Return the incident with its peak, and its cost up to its end or `updated_at_ms`."""
    spans = [span for span in _spans(incident) if span.from_ms < span.to_ms]
    gpus = peak_gpus = 0.0
    peak_ms = 0
    changes = [(s.from_ms, s.gpus) for s in spans] + [(s.to_ms, -s.gpus) for s in spans]
    for at_ms, change in sorted(changes):
        if (gpus := round(gpus + change, 9)) >= peak_gpus:
            peak_gpus, peak_ms = gpus, at_ms
    peak = [span for span in spans if span.from_ms <= peak_ms < span.to_ms]
    end_ms = incident.resolved_at_ms or incident.updated_at_ms
    return replace(
        incident,
        gpus=round(peak_gpus, 6),
        unpriced_gpus=round(sum(span.gpus for span in peak if span.usd_per_hour is None), 6),
        cost_usd_per_hour=priced_sum(span.usd_per_hour for span in peak),
        cost_usd=priced_sum(
            span.usd_per_hour * max(0, min(span.to_ms, end_ms) - span.from_ms) / HOUR_MS
            for span in spans
            if span.usd_per_hour is not None
        ),
    )


def _spans(incident: Incident) -> Iterator[_Span]:
    """Faulty hardware counts whole, held or not, so a victim counts only while it is not faulty."""
    deaths = [fault for fault in incident.faults if not fault.uuid]
    for fault in incident.faults:
        to_ms = max(fault.cleared_at_ms or OPEN_END_MS, fault.since_ms + 1)
        span = _Span(fault.since_ms, to_ms, fault.gpus, fault.cost_usd_per_hour)
        yield from _outside(span, deaths if fault.uuid else [])
    for victim in incident.victims:
        cost, count = victim.cost_usd_per_hour, len(victim.devices)
        span = _Span(victim.from_ms, victim.to_ms or OPEN_END_MS, victim.gpu_share, cost)
        if victim.node != incident.node:
            yield span
            continue
        span = span._replace(gpus=span.gpus / count, usd_per_hour=cost and cost / count)
        for device in victim.devices:
            uuids = "", device, device.rpartition("/")[0]
            yield from _outside(span, [fault for fault in incident.faults if fault.uuid in uuids])


def _outside(span: _Span, faults: list[Fault]) -> Iterator[_Span]:
    for fault in sorted(faults, key=lambda fault: fault.since_ms):
        yield span._replace(to_ms=min(span.to_ms, fault.since_ms))
        span = span._replace(from_ms=max(span.from_ms, fault.cleared_at_ms or OPEN_END_MS))
    yield span
