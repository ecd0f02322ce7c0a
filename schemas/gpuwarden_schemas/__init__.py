"""gpuwarden's messages, topics and Kafka settings. These names are its only public API."""

from gpuwarden_schemas._settings import Secret
from gpuwarden_schemas.facts import (
    Demand,
    HolderFacts,
    JobOutcome,
    NodeFacts,
    PendingRequest,
    Requirement,
    Taint,
    Toleration,
)
from gpuwarden_schemas.findings import Finding, FindingKind, Severity
from gpuwarden_schemas.holders import Holder, Workload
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
    "REJECTED",
    "STATE",
    "TELEMETRY",
    "USAGE",
    "Acknowledgement",
    "AppliedPolicy",
    "Counters",
    "Demand",
    "DeviceState",
    "Finding",
    "FindingKind",
    "GpuSample",
    "GpuUsage",
    "Health",
    "Holder",
    "HolderFacts",
    "Holding",
    "HoldingUsage",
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
    "Taint",
    "Telemetry",
    "Tick",
    "Toleration",
    "Topic",
    "Usage",
    "Verdict",
    "Workload",
    "WorkloadClass",
    "encode",
]
