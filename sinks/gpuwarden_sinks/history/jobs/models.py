"""The response of /api/v1/history/jobs."""

from msgspec import Struct

from gpuwarden_schemas import Holder, Workload
from gpuwarden_schemas.facts import JobResult
from gpuwarden_sinks.history.models import Spend


class JobDevice(Struct):
    """A GPU or MIG instance while the job held it. On a shared one, readings are the device's."""

    node: str
    uuid: str
    instance: int | None
    index: int | None
    model: str
    activity_ratio: float | None
    memory_peak_mib: float | None
    memory_total_mib: float | None


class PastJob(Struct, kw_only=True):
    """One pod, Slurm job or process. `duration_ms` is how long it was seen to hold a GPU.

    With no `result`, no outcome was recorded, and `ended_at_ms` may be five minutes late. A job is
    `running` if the latest usage of its node still has it. It is `partial` while the usage of its
    last minutes has not arrived.
    """

    cluster: str
    holder: Holder
    workload: Workload
    team: str
    page: str
    result: JobResult | None
    running: bool
    partial: bool
    ended_at_ms: int
    duration_ms: int | None
    total: Spend
    devices: list[JobDevice]
    devices_omitted: int
    advice: str


class PastJobs(Struct):
    """The latest first. `total` covers all `count` jobs, on this page or not."""

    jobs: list[PastJob]
    omitted: int
    count: int
    total: Spend
