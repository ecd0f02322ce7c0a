"""The table of finding kinds. The sinks read it, and keep no lists of kinds of their own."""

from dataclasses import dataclass
from typing import Final, Literal

from gpuwarden_schemas import FindingKind

Category = Literal[
    "waste", "health", "telemetry_fault", "node_silent", "node_unclaimed", "stranded", "reclaim"
]
"""Findings of one category and subject share an alert. The names are part of stored alert keys."""

About = Literal["holder", "gpu", "node", "cluster", "request", "action"]
"""What a finding's subject is.

holder:  the workload that holds a GPU, or the GPU itself if the workload is unknown.
cluster: the whole cluster, so that many nodes with one problem can share an alert.
request: the workload that waits for GPUs, or the finding itself if the workload is unknown.
action:  one thing that gpuwarden did, or will do, to a workload.
"""


@dataclass(frozen=True)
class Kind:
    category: Category
    about: About
    alert_name: str
    """Alertmanager's `alertname`. The kinds of one category have the same."""
    event_reason: str
    """The reason of its Kubernetes Events."""
    page: str = ""
    """Its dashboard page. Empty means the page of its workload or node."""
    decided_by: Literal["engine", "server"] = "engine"
    """After a restart, the server needs some time to find its own findings again."""

    @property
    def is_waste(self) -> bool:
        return self.category == "waste"

    @property
    def is_about_workload(self) -> bool:
        return self.about in ("holder", "request", "action")

    @property
    def ended_label(self) -> str:
        """A finding that reports an action only expires: nothing was fixed."""
        return "No longer current" if self.about == "action" else "Resolved"


KINDS: Final[dict[FindingKind, Kind]] = {
    "idle": Kind("waste", "holder", "GPUWorkloadWasteful", "GPUIdle"),
    "memory_held": Kind("waste", "holder", "GPUWorkloadWasteful", "GPUMemoryHeld"),
    "stalled": Kind("waste", "holder", "GPUWorkloadWasteful", "GPUStalled"),
    "health": Kind("health", "gpu", "GPUUnhealthy", "GPUUnhealthy"),
    "telemetry_fault": Kind("telemetry_fault", "gpu", "GPUTelemetryFault", "GPUTelemetryFault"),
    "node_silent": Kind("node_silent", "cluster", "GPUNodesSilent", "GPUNodeSilent"),
    "node_unclaimed": Kind("node_unclaimed", "node", "GPUNodeUnclaimed", "GPUNodeUnclaimed"),
    "stranded": Kind(
        "stranded",
        "request",
        "GPURequestStranded",
        "GPURequestStranded",
        page="/#/fragmentation",
        decided_by="server",
    ),
    "reclaim": Kind(
        "reclaim", "action", "GPUReclaim", "GPUReclaim", page="/#/reclaims", decided_by="server"
    ),
}
