"""The requests that history serves. A request's fields are the query parameters of its route."""

from typing import Annotated, ClassVar, Final, Literal

from msgspec import Meta, Struct

from gpuwarden_common.limits import Text, TimeMs
from gpuwarden_schemas import FindingKind

HOURS_MAX: Final = 3660 * 24
MONTH_PATTERN: Final = r"^20[0-9]{2}-(0[1-9]|1[0-2])$"
ROWS_HEADER: Final = "Gpuwarden-Rows"

Hours = Annotated[float, Meta(gt=0, le=HOURS_MAX)]
Limit = Annotated[int, Meta(ge=1, le=10_000)]
Offset = Annotated[int, Meta(ge=0, le=10**9)]
Month = Annotated[str, Meta(pattern=MONTH_PATTERN)]
CostBy = Literal["namespace", "team", "workload", "model", "user", "cluster"]
ExportTable = Literal["usage", "gpus", "findings", "jobs", "incidents"]
ExportFormat = Literal["csv", "parquet"]


class HistoryRequest(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The `hours` or the `month` up to `until_ms`, or now. With no `cluster`, all of them."""

    path: ClassVar[str]
    hours: Hours = 24
    until_ms: TimeMs | None = None
    cluster: Text | None = None
    month: Month | None = None


class FleetRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/history/fleet"
    team: Text | None = None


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
    offset: Offset = 0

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
    offset: Offset = 0


class IncidentsRequest(HistoryRequest, kw_only=True, frozen=True):
    path: ClassVar[str] = "/api/v1/history/incidents"
    node: Text | None = None
    limit: Limit = 100
    offset: Offset = 0


class CostRequest(HistoryRequest, kw_only=True, frozen=True):
    """CSV has every row, and is always `per_cluster` and in whole `cents`."""

    path: ClassVar[str] = "/api/v1/cost"
    by: CostBy = "namespace"
    team: Text | None = None
    spread_free: bool = False
    per_cluster: bool = False
    cents: bool = False
    limit: Limit = 100
    offset: Offset = 0
    format: Literal["json", "csv"] = "json"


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


FileRequest = ExportRequest | CostRequest
