"""Settings for history."""

from typing import Annotated

from msgspec import Meta

from gpuwarden_common.settings import Section, about


class HistorySettings(Section, frozen=True):
    """How long history is kept, and what it may use."""

    retention_days: Annotated[
        Annotated[float, Meta(gt=0, le=3660)] | None,
        about(
            "Older history is deleted, daily totals too. "
            "Without it, rows are kept for 90 days and daily totals for 13 months."
        ),
    ] = None
    memory_mib: Annotated[
        int, about("Memory for DuckDB. A larger query spills to disk.", ge=128, le=1_048_576)
    ] = 512
    ledger_workloads_max: Annotated[
        int, about("How many workloads get their own usage counters. The rest are summed.", ge=0)
    ] = 200
