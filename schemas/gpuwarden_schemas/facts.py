"""What Kubernetes or Slurm knows about nodes, finished jobs and waiting requests."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuwarden_schemas._base import Count, Name, NodeRecord, Price, Record, Text, TimeMs, Value
from gpuwarden_schemas.holders import Holder, Workload

JobResult = Literal["succeeded", "failed", "out_of_memory", "cancelled"]


class Requirement(Value, kw_only=True, frozen=True):
    """A test of one node label, as in Kubernetes. The key `metadata.name` tests the node's name."""

    key: Text
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: tuple[Text, ...] = ()


class SlurmFacts(Record, kw_only=True):
    """What decides whether a Slurm job may be cancelled. `opt_in` is what its comment says."""

    partition: Text = ""
    opt_in: bool | None = None
    heterogeneous: bool = False
    requeued: bool = False


class HolderFacts(Record, kw_only=True):
    """A pod or job that was given GPUs on the node.

    `labels` has only the keys that policies match on. `requests` counts by resource name, such as
    nvidia.com/gpu. A `restartable` holder is started again elsewhere by its controller, on a node
    that meets its `node_terms`. With `owner_unread`, the cluster agent could not read `workload`,
    so its labels and its own owners are unknown.
    `notify` and `snoozed_until` are the annotations that say who to tell about it, and until when
    not to. They are as a user wrote them, and so are unchecked.
    """

    holder: Holder
    workload: Workload
    team: Text = ""
    labels: dict[Text, Text] = {}
    reapable: bool = False
    requests: dict[Text, Count] = {}
    restartable: bool = False
    node_terms: tuple[tuple[Requirement, ...], ...] = ()
    owner_unread: bool = False
    slurm: SlurmFacts | None = None
    notify: Text = ""
    snoozed_until: Text = ""


class Taint(Value, kw_only=True, frozen=True):
    """A Kubernetes taint."""

    key: Text
    value: Text = ""
    effect: Text = ""


class NodeFacts(NodeRecord, kw_only=True, tag="facts"):
    """All that is known of a node. It is resent regularly, and each message replaces the last.

    `cordoned` also covers draining and a taint for removal. `ready` is the scheduler's view of the
    node's health. `labels` has only the keys that some `node_terms` select on; a Slurm node has
    `partition/NAME` and `feature/NAME` with the value `true`. `consolidate_after_seconds` is the
    NodePool's; with a `node_pool` and no such wait, the pool never consolidates.
    `cordoned_by` is `gpuwarden` or `automation`, and is empty for a person's cordon.
    With `dra`, the node offers its GPUs through Dynamic Resource Allocation.
    """

    at_ms: TimeMs
    scheduler: Literal["kubernetes", "slurm"]
    removed: bool = False
    cordoned: bool = False
    ready: bool = True
    price_usd_per_hour: Price | None = None
    price_source: Text = ""
    physical_gpus: Count | None = None
    allocatable: dict[Text, Count] = {}
    labels: dict[Text, Text] = {}
    taints: tuple[Taint, ...] = ()
    holders: Annotated[tuple[HolderFacts, ...], Meta(max_length=2048)] = ()
    node_pool: Text = ""
    consolidate_after_seconds: Count | None = None
    drain_blockers: Annotated[tuple[Text, ...], Meta(max_length=64)] = ()
    cordoned_by: Text = ""
    dra: bool = False


class JobOutcome(NodeRecord, kw_only=True, tag="outcome"):
    """A holder that ended. It may be repeated, and is sent once for each node that it ran on."""

    ended_at_ms: TimeMs
    holder: Holder
    workload: Workload
    result: JobResult
    team: Text = ""


class Toleration(Value, kw_only=True, frozen=True):
    """A Kubernetes toleration. An empty key or effect, or an absent value, matches any."""

    key: Text = ""
    value: Text | None = None
    effect: Text = ""


class PendingRequest(Record, kw_only=True):
    """A pod or job that waits for `count` of `resource` on each of `nodes` nodes.

    A node is eligible if it meets every requirement of any one of `node_terms`, or there are none.
    `waits_for` is `admission` in Kueue's queue, where `holder` is Kueue's Workload and its `pods`
    pods may share nodes. It is `claim` for a DRA claim, whose `resource` is a device class.
    """

    holder: Holder
    workload: Workload
    since_ms: TimeMs
    resource: Name
    count: Count
    nodes: Count = 1
    node_terms: tuple[tuple[Requirement, ...], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    needs_nvlink: bool = False
    priority: int = 0
    waits_for: Text = ""
    pods: Count = 1


class Demand(Record, kw_only=True):
    """A cluster's waiting GPU requests, oldest first. `omitted` counts those that are left out.

    Those with a `waits_for` are in `other_requests`, so that a reader that does not know the field
    does not take them for ordinary pods.
    """

    cluster: Name
    at_ms: TimeMs
    requests: tuple[PendingRequest, ...] = ()
    omitted: Count = 0
    other_requests: tuple[PendingRequest, ...] = ()

    @property
    def key(self) -> str:
        """The Kafka key."""
        return self.cluster
