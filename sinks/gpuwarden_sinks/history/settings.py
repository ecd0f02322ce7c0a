"""Settings for history."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class HistorySettings(Section, frozen=True):
    """How long history is kept, and what it may use."""

    retention_days: Annotated[float, about("Older history is deleted.", gt=0, le=3660)] = 90
    memory_mib: Annotated[
        int, about("Memory for DuckDB. A larger query spills to disk.", ge=128, le=1_048_576)
    ] = 512
    ledger_workloads_max: Annotated[
        int, about("How many workloads get their own usage counters. The rest are summed.", ge=0)
    ] = 200
