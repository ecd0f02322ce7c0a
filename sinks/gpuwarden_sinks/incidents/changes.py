"""Changes to an incident's faults, victims and timeline. Each keeps the incident's size bounded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.text import counted
from gpuwarden_schemas import Fault, Incident, TimelineEntry, Victim
from gpuwarden_sinks.incidents.wording import evidence, gpu_label

_FAULTS_MAX: Final = 160
_ENTRIES_MAX: Final = 100
_TEXT_LENGTH_MAX: Final = 500
_VICTIMS_MAX: Final = 50_000
_ONE_ENTRY_MS: Final = 120_000


def with_entry(incident: Incident, entry: TimelineEntry) -> Incident:
    entry = replace(entry, text=entry.text[:_TEXT_LENGTH_MAX], by=entry.by[:_TEXT_LENGTH_MAX])
    if entry in incident.timeline:
        return incident
    entries = sorted([*incident.timeline, entry], key=lambda each: each.at_ms)
    if len(entries) > _ENTRIES_MAX:
        del entries[_ENTRIES_MAX // 2]
    return replace(incident, timeline=tuple(entries))


def with_faults(incident: Incident, faults: Iterable[Fault], now_ms: int) -> Incident:
    """Add the faults that are new, and update those that are still there or have just cleared."""
    kept = list(incident.faults)
    places = {identity(f): place for place, f in enumerate(kept) if f.cleared_at_ms is None}
    for fault in faults:
        name = gpu_label(fault)
        if (place := places.get(identity(fault))) is None:
            if len(kept) >= _FAULTS_MAX:
                continue
            kept.append(fault)
            incident = _noted(incident, fault.since_ms, "fault", f"{name}: {evidence(fault)}.")
        else:
            known = kept[place] = replace(kept[place], cleared_at_ms=fault.cleared_at_ms)
            if new := tuple(code for code in fault.codes if code not in known.codes):
                known.codes, known.evidence = (*known.codes, *new), fault.evidence
                known.remedy, known.worsened_at_ms = fault.remedy, now_ms
                text = f"{name} also has {', '.join(new)}."
                incident = _noted(incident, now_ms, "worsened", text)
            known.evidence = known.evidence or fault.evidence
            known.serial = known.serial or fault.serial
            known.cost_usd_per_hour = known.cost_usd_per_hour or fault.cost_usd_per_hour
        if fault.cleared_at_ms is not None:
            incident = _noted(incident, fault.cleared_at_ms, "cleared", f"{name}: it has cleared.")
    return replace(incident, faults=tuple(kept))


def with_victims(incident: Incident, victims: Sequence[Victim], now_ms: int) -> Incident:
    before = round(sum(each.stopped_gpus for each in incident.workloads), 6)
    stopped: defaultdict[str, float] = defaultdict(float)
    for victim in victims[:_VICTIMS_MAX]:
        if victim.to_ms is None:
            stopped[victim.workload.key] += victim.gpu_share
    workloads = [
        replace(each, stopped_gpus=round(stopped[each.workload.key], 6))
        for each in incident.workloads
    ]
    incident = replace(incident, victims=tuple(victims[:_VICTIMS_MAX]), workloads=tuple(workloads))
    after = round(sum(each.stopped_gpus for each in workloads), 6)
    if after == before or incident.resolved_at_ms is not None:
        return incident
    kind = "stopped" if after > before else "resumed"
    text = f"Work has stopped on {counted(after, 'GPU')}."
    if after < before:
        text = f"GPUs work again or were released, which leaves {after:,.10g} stopped."
    # The nodes of one job report one after the other.
    last = incident.timeline[-1]
    if last.kind == kind and now_ms - last.at_ms < _ONE_ENTRY_MS:
        incident.timeline, now_ms = incident.timeline[:-1], last.at_ms
    return _noted(incident, now_ms, kind, text)


def identity(fault: Fault) -> str:
    return fault.finding or fault.uuid


def _noted(incident: Incident, at_ms: int, kind: str, text: str) -> Incident:
    return with_entry(incident, TimelineEntry(at_ms=at_ms, kind=kind, text=text))
