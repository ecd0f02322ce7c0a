"""What the incident routes answer, and an incident's row in the replay report."""

from typing import Final

from msgspec import Struct

from gpuwarden_common.text import rfc3339
from gpuwarden_schemas import Incident

LIMIT_MAX: Final = 1000


class IncidentList(Struct):
    """The latest first, without victims. Give `next` as `after` for the following page.

    `gpu` is the UUID of the GPU that the subject names, if it names one.
    """

    incidents: list[Incident]
    omitted: int
    next: str | None
    gpu: str | None


class IncidentRow(Struct):
    id: str
    cause: str
    node: str
    opened_at: str
    resolved_at: str | None
    workloads: list[str]
    gpus: float
    cost_usd_per_hour: float | None
    cost_usd: float | None
    repeats: int

    @classmethod
    def of(cls, incident: Incident) -> "IncidentRow":
        resolved_ms = incident.resolved_at_ms
        return cls(
            id=incident.id,
            cause=incident.cause,
            node=incident.node,
            opened_at=rfc3339(incident.opened_at_ms),
            resolved_at=None if resolved_ms is None else rfc3339(resolved_ms),
            workloads=[each.workload.key for each in incident.workloads],
            gpus=int(incident.gpus) if incident.gpus % 1 == 0 else incident.gpus,
            cost_usd_per_hour=incident.cost_usd_per_hour,
            cost_usd=incident.cost_usd,
            repeats=incident.repeats,
        )
