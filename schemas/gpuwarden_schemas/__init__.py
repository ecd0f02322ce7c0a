"""gpuwarden's messages, topics and Kafka settings. These names are its only public API."""

from gpuwarden_schemas._settings import Secret
from gpuwarden_schemas.facts import (
    Demand,
    HolderFacts,
    JobOutcome,
    NodeFacts,
    PendingRequest,
    Requirement,
    SlurmFacts,
    Taint,
    Toleration,
)
from gpuwarden_schemas.findings import Finding, FindingKind, Severity
from gpuwarden_schemas.holders import Holder, Workload
from gpuwarden_schemas.incidents import AffectedWorkload, Fault, Incident, TimelineEntry, Victim
from gpuwarden_schemas.kafka import KafkaSettings
from gpuwarden_schemas.samples import Counters, GpuSample, Load, MigSample, NodeSample
from gpuwarden_schemas.state import (
    AppliedPolicy,
    DeviceState,
    Health,
    Holding,
    Means,
    NodeState,
    Reason,
    Verdict,
    WorkloadClass,
)
from gpuwarden_schemas.telemetry import Acknowledgement, Rejection, Telemetry, Tick
from gpuwarden_schemas.topics import (
    DEMAND,
    FINDINGS,
    INCIDENTS,
    REJECTED,
    STATE,
    TELEMETRY,
    USAGE,
    Topic,
    encode,
)
from gpuwarden_schemas.usage import GpuUsage, HoldingUsage, NodeUsage, Usage

__all__ = [
    "DEMAND",
    "FINDINGS",
    "INCIDENTS",
    "REJECTED",
    "STATE",
    "TELEMETRY",
    "USAGE",
    "Acknowledgement",
    "AffectedWorkload",
    "AppliedPolicy",
    "Counters",
    "Demand",
    "DeviceState",
    "Fault",
    "Finding",
    "FindingKind",
    "GpuSample",
    "GpuUsage",
    "Health",
    "Holder",
    "HolderFacts",
    "Holding",
    "HoldingUsage",
    "Incident",
    "JobOutcome",
    "KafkaSettings",
    "Load",
    "Means",
    "MigSample",
    "NodeFacts",
    "NodeSample",
    "NodeState",
    "NodeUsage",
    "PendingRequest",
    "Reason",
    "Rejection",
    "Requirement",
    "Secret",
    "Severity",
    "SlurmFacts",
    "Taint",
    "Telemetry",
    "Tick",
    "TimelineEntry",
    "Toleration",
    "Topic",
    "Usage",
    "Verdict",
    "Victim",
    "Workload",
    "WorkloadClass",
    "encode",
]
