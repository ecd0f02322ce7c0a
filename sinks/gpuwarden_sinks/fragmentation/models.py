"""The response of GET /api/v1/fragmentation. Unknown is null."""

from typing import Literal

from msgspec import Struct

from gpuwarden_schemas import Holder, Workload

SlotState = Literal["free", "taken", "idle", "sick", "closed"]
"""`idle` is taken and unused, `sick` is CRIT, `closed` is unheld but takes no work."""


class Slot(Struct, frozen=True, gc=False):
    """One device on the map. `workload` is null if the scheduler alone says that it is taken."""

    state: SlotState
    index: int | None
    instance: int | None
    island: int | None
    workload: Workload | None


class NodeMap(Struct, kw_only=True):
    """One node's devices of one model. Its free ones are `scattered` if no waiting request fits."""

    cluster: str
    node: str
    model: str
    free: int
    cordoned: bool
    scattered: bool
    slots: list[Slot]


class SizeMeasure(Struct, kw_only=True):
    """For requests of `size` on one node, or with `nvlink` on one island."""

    size: int
    nvlink: bool
    stranded_ratio: float
    requests_fitting: int
    waiting: int


class ModelMeasure(Struct, kw_only=True):
    """One GPU model, or one MIG profile of it, in one cluster.

    `nodes_by_free` counts nodes by their free devices. `scattered` devices are free where requests
    wait and none of them fits; the cost leaves out the `scattered_unpriced` ones. `longest_wait_ms`
    is that of a request for more than one device. These are null while demand is unknown.
    """

    cluster: str
    model: str
    devices: int
    free: int
    largest_block: int
    nodes_by_free: dict[int, int]
    sizes: list[SizeMeasure]
    scattered: int | None
    scattered_unpriced: int | None
    scattered_cost_usd_per_hour: float | None
    longest_wait_ms: int | None


class Step(Struct, frozen=True, kw_only=True):
    """Reclaim a whole idle workload, or move one `holder` of it from `node` to `to_node`.

    `gpus` is all that the step disturbs, on any node. `reapable` is the workload's opt-in.
    """

    action: Literal["reclaim", "move"]
    workload: Workload
    node: str
    gpus: int
    reapable: bool
    holder: Holder | None
    to_node: str | None


class Plan(Struct, frozen=True, kw_only=True):
    """Advice that opens `nodes`. With no steps there is no plan, and `summary` says why."""

    summary: str
    nodes: tuple[str, ...]
    steps: tuple[Step, ...]


class Waiting(Struct, kw_only=True):
    """A request for `count` devices on each of `nodes` nodes.

    `free` and `largest_block` count eligible nodes only. A request that `fits` waits for something
    other than GPUs; one that is `short` would not fit even if they were all on one node. Only
    requests that do not fit have a plan. `waits_for` and `pods` are as in `PendingRequest`.
    `models` are those that the eligible nodes have.
    """

    cluster: str
    holder: Holder
    workload: Workload
    since_ms: int
    resource: str
    count: int
    nodes: int
    needs_nvlink: bool
    state: Literal["fits", "stranded", "short"]
    free: int
    largest_block: int
    plan: Plan | None
    waits_for: str = ""
    pods: int = 1
    models: list[str] = []


class HeldNode(Struct, frozen=True, kw_only=True):
    """A node that the extender lets drain for a waiting request."""

    node: str
    holder: Holder
    workload: Workload
    count: int
    priority: int


class Fragmentation(Struct, kw_only=True):
    """`nodes` has those with gaps first. `without_demand` names clusters whose queue is unknown."""

    at_ms: int
    models: list[ModelMeasure]
    waiting: list[Waiting]
    waiting_omitted: int
    nodes: list[NodeMap]
    nodes_omitted: int
    without_demand: list[str]
    holds: list[HeldNode]
