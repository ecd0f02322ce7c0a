"""The requests that history serves. A request's fields are the query parameters of its route."""

from typing import Annotated, ClassVar, Final, Literal

from msgspec import Meta, Struct

from gpuwarden_common.limits import Text, TimeMs
from gpuwarden_schemas import FindingKind

HOURS_MAX: Final = 3660 * 24
ROWS_HEADER: Final = "Gpuwarden-Rows"

Hours = Annotated[float, Meta(gt=0, le=HOURS_MAX)]
Limit = Annotated[int, Meta(ge=1, le=10_000)]
CostBy = Literal["namespace", "team", "workload", "model"]
ExportTable = Literal["usage", "gpus", "findings", "jobs", "incidents"]
ExportFormat = Literal["csv", "parquet"]


class HistoryRequest(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The `hours` before `until_ms`, or before now. With no `cluster`, all of them."""

    path: ClassVar[str]
    hours: Hours = 24
    until_ms: TimeMs | None = None
    cluster: Text | None = None


class FleetRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/history/fleet"


class NodeRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/history/node"
    node: Text


class WorkloadRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/history/workload"
    namespace: Text = ""
    kind: Text
    name: Text


class JobsRequest(HistoryRequest, kw_only=True, frozen=True):
    """The ended jobs that `subject` names, or those of one workload.

    With `running`, also those that history has not yet seen end.
    """

    path: ClassVar[str] = "/api/v1/history/jobs"
    hours: Hours = HOURS_MAX
    subject: Annotated[str, Meta(min_length=1, max_length=2048)] | None = None
    namespace: Text | None = None
    kind: Text | None = None
    name: Text | None = None
    running: bool = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 20
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0

    def __post_init__(self) -> None:
        if self.subject is None and self.name is None:
            raise ValueError("give `subject`, or a workload's `name`")


class FindingsRequest(HistoryRequest, kw_only=True, frozen=True):
    """`namespace`, `kind` and `name` are the workload's."""

    path: ClassVar[str] = "/api/v1/history/findings"
    node: Text | None = None
    namespace: Text | None = None
    kind: Text | None = None
    name: Text | None = None
    finding_kind: FindingKind | None = None
    limit: Limit = 100


class IncidentsRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/history/incidents"
    node: Text | None = None
    limit: Limit = 100


class CostRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/cost"
    by: CostBy = "namespace"
    limit: Limit = 100


class DiagRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/diag"
    node: Text | None = None
    limit: Limit = 100


class InsightsRequest(HistoryRequest, kw_only=True, frozen=True):
    """`limit` applies to each kind of insight."""

    path: ClassVar[str] = "/api/v1/insights"
    hours: Hours = 6
    node: Text | None = None
    limit: Limit = 10


class ExportRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/export"
    hours: Hours = HOURS_MAX
    table: ExportTable = "usage"
    format: ExportFormat = "csv"
