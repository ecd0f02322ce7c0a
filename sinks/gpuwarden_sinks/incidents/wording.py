"""An incident in words that a person can act on."""

from typing import Final

from gpuwarden_common.health_causes import CAUSES, REMEDIES
from gpuwarden_common.text import counted, dollars, workload_label
from gpuwarden_schemas import AffectedWorkload, Fault, Incident
from gpuwarden_sinks.fleet.incident_index import STRAGGLER
from gpuwarden_sinks.incidents.jobs import REPLICATED_KINDS

_NAMED_MAX: Final = 3


def gpu_label(fault: Fault) -> str:
    if not fault.uuid:
        return "The node"
    return fault.uuid if fault.index is None else f"GPU {fault.index}"


def evidence(fault: Fault) -> str:
    # Some sentences in the table need a reading, which only the node's state has filled in.
    known = [CAUSES[code].sentence for code in fault.codes if code in CAUSES]
    sentences = fault.evidence or [text for text in known if "{" not in text] or fault.codes
    return "; ".join(sentences[:_NAMED_MAX])


def summary(incident: Incident) -> str:
    """It changes only with the facts, so it has no duration and no running total."""
    faults, slow = _current_faults(incident), incident.cause == STRAGGLER
    sentences = [_cause(incident, faults)]
    workloads = sorted(incident.workloads, key=lambda each: (-each.stopped_gpus, -each.gpus))
    sentences += (_effect(incident, each) for each in workloads[:_NAMED_MAX])
    if len(workloads) > _NAMED_MAX:
        sentences.append(f"It also affects {counted(len(workloads) - _NAMED_MAX, 'workload')}.")
    if not slow and (incident.victims or not any(map(_is_wholly_at_risk, workloads))):
        cost = _cost(incident.cost_usd_per_hour)
        if incident.unpriced_gpus and incident.cost_usd_per_hour is not None:
            cost += f", not counting {incident.unpriced_gpus:,.10g} unpriced"
        sentences.append(f"It put {counted(incident.gpus, 'GPU')} out of work, {cost}.")
    moved = max(fault.repeats for fault in faults)
    if repeats := max(incident.repeats, moved):
        who = "this GPU" if moved == repeats else incident.node
        earlier = counted(repeats, "earlier slowdown" if slow else "earlier incident")
        sentences.append(f"This is a repeat: {who} had {earlier} in 30 days.")
    return " ".join(filter(None, dict.fromkeys([*sentences, advice(incident)])))


def advice(incident: Incident) -> str:
    """Return what a person should do. The summary ends with it."""
    faults = _current_faults(incident)
    moved = max(fault.repeats for fault in faults)
    checks = [CAUSES[code].check for code in faults[0].codes if code in CAUSES]
    if incident.remedy == "replace" and (moved < 2 <= incident.repeats or not faults[0].uuid):
        sentences = ["Drain the node, and have it repaired or replaced."]
    elif incident.cause == STRAGGLER:
        sentences = checks or ["Check its clock settings, power limit and cooling."]
    else:
        sentences = [*checks, REMEDIES.get(incident.remedy, "")]
    return " ".join(filter(None, dict.fromkeys(sentences)))


def _current_faults(incident: Incident) -> list[Fault]:
    return [each for each in incident.faults if each.cleared_at_ms is None] or [*incident.faults]


def _cause(incident: Incident, faults: list[Fault]) -> str:
    first = faults[0]
    if not first.uuid:
        return f"{incident.node} died under work: {evidence(first)}."
    gpus = list({fault.uuid: fault for fault in faults if fault.uuid}.values())
    model = f" ({first.model})" if first.model else ""
    state = "slow" if incident.cause == STRAGGLER else "failing"
    if len(gpus) == 1:
        return f"{gpu_label(first)}{model} on {incident.node} is {state}: {evidence(first)}."
    return (
        f"{len(gpus)} GPUs{model} on {incident.node} are {state}, "
        f"{gpu_label(first)} first: {evidence(first)}."
    )


def _effect(incident: Incident, affected: AffectedWorkload) -> str:
    name, gpus = workload_label(affected.workload), counted(affected.gpus, "GPU")
    cost = _cost(affected.cost_usd_per_hour)
    replicated = affected.workload.kind in REPLICATED_KINDS
    if incident.cause == STRAGGLER:
        return f"It slows {'a replica of ' * replicated}{name}, which holds {gpus}, {cost}."
    if affected.stopped_gpus:
        return f"It stopped {affected.stopped_gpus:,.10g} of the {gpus} of {name}."
    if affected.released or incident.resolved_at_ms is not None:
        return f"It was under {name}, which held {gpus}."
    if replicated:
        return f"It puts a replica of {name} at risk. Its replicas have {gpus} in all."
    return f"It puts {name} at risk, with {gpus}, {cost}."


def _is_wholly_at_risk(affected: AffectedWorkload) -> bool:
    return not affected.released and affected.workload.kind not in REPLICATED_KINDS


def _cost(usd_per_hour: float | None) -> str:
    return "at an unknown price" if usd_per_hour is None else f"at {dollars(usd_per_hour)} an hour"
