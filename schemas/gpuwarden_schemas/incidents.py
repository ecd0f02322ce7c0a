"""The incidents topic: each hardware fault, with the work that it stopped and what that cost."""

from gpuwarden_schemas._base import Record
from gpuwarden_schemas.findings import Severity
from gpuwarden_schemas.holders import Holder, Workload


class Fault(Record, kw_only=True):
    """A faulty or slow GPU or, with no `uuid`, a node that died.

    `finding` is the id of the finding that reports it, and is empty for a straggler. `codes` are
    its causes, the worst first, and `evidence` has sentences about them. `repeats` counts the
    earlier incidents of this GPU in 30 days, on any node. `worsened_at_ms` is when it last gained
    a code. `gpus` and `cost_usd_per_hour` are the hardware that it puts out of service.
    """

    codes: tuple[str, ...]
    since_ms: int
    cleared_at_ms: int | None = None
    worsened_at_ms: int | None = None
    gpus: float = 1.0
    cost_usd_per_hour: float | None = None
    finding: str = ""
    evidence: tuple[str, ...] = ()
    remedy: str = ""
    repeats: int = 0
    uuid: str = ""
    index: int | None = None
    model: str = ""
    serial: str = ""
    temperature_celsius: float | None = None
    power_watts: float | None = None


class AffectedWorkload(Record, kw_only=True):
    """A workload that held faulty hardware.

    `gpus` and `cost_usd_per_hour` are the most that it held in the cluster, and so what is at risk.
    `stopped_gpus` is how many of them are this incident's victims now. Once `released`, it holds
    none.
    """

    workload: Workload
    gpus: float
    cost_usd_per_hour: float | None = None
    team: str = ""
    stopped_gpus: float = 0.0
    released: bool = False


class Victim(Record, kw_only=True):
    """The devices of one holder on one node that a fault kept from working.

    Each of `devices` is a GPU's UUID, or `UUID/INSTANCE` for a MIG instance. `gpu_share` and
    `cost_usd_per_hour` are this holder's part of them all. It has `to_ms` once it works again, is
    released, or the incident resolves. No time of a holder's device is in two victims.
    """

    node: str
    devices: tuple[str, ...]
    holder: Holder
    workload: Workload
    gpu_share: float
    from_ms: int
    to_ms: int | None = None
    team: str = ""
    cost_usd_per_hour: float | None = None


class TimelineEntry(Record, kw_only=True):
    """One event of an incident. New kinds may appear. `by` names the person who caused it."""

    at_ms: int
    kind: str
    text: str
    by: str = ""


class Incident(Record, kw_only=True):
    """The current state of one incident. It is open until it has `resolved_at_ms`.

    `id` comes from the first fault, so a replay repeats it. `cause` is that fault's health code,
    `node_died` or `straggler`, and `since_ms` is when it began. `repeats` counts the earlier
    incidents on this node in 30 days. `remedy` is restart_job, reset_gpu, reboot or replace.

    `gpus` is the most GPUs that were out of work at once, the faulty ones included, and
    `cost_usd_per_hour` is their price. `cost_usd` is the loss from the fault to `updated_at_ms`.
    A cost is absent if nothing in it has a price, and leaves out `unpriced_gpus` otherwise. A
    straggler stops nothing, so it has no GPUs or cost of its own: see its `workloads`.

    A message lists as many victims as fit, and counts the rest in `victims_omitted`. The totals
    include them all. `timeline` has the first and the latest events.

    From the fifth node of a cluster with a GPU fault in two minutes, incidents share a `storm`,
    which is the id of the first of them. It is set as an incident opens, and never changes.
    """

    id: str
    cluster: str
    node: str
    cause: str
    severity: Severity
    summary: str
    since_ms: int
    opened_at_ms: int
    updated_at_ms: int
    resolved_at_ms: int | None = None
    remedy: str = ""
    repeats: int = 0
    gpus: float = 0.0
    unpriced_gpus: float = 0.0
    cost_usd_per_hour: float | None = None
    cost_usd: float | None = None
    faults: tuple[Fault, ...] = ()
    workloads: tuple[AffectedWorkload, ...] = ()
    victims: tuple[Victim, ...] = ()
    victims_omitted: int = 0
    timeline: tuple[TimelineEntry, ...] = ()
    storm: str = ""

    @property
    def key(self) -> str:
        """The Kafka key."""
        return self.id
