"""The table of GPU sources. A new source is a file with its class, and one row here."""

from typing import Final, NamedTuple


class SourceType(NamedTuple):
    """Where a source's class is, and how the chooser and the merge must treat its readings."""

    class_path: str
    """`module:Class` in this package. It is imported only if used, to save the agent's memory."""
    runs_program: bool = False
    """It works over SSH too, and runs only while the other sources leave a gap."""
    calls_driver: bool = False
    """It calls the driver itself, so where it gets nothing, other sources' values are stale."""
    driver_fallback: bool = False
    """It is a program that adds nothing while a source that calls the driver works."""
    caches: bool = False
    """It may go on serving old values, so its energy counter is watched for a freeze."""
    stale_inventory: bool = False
    """It is the last to notice a GPU that has gone, or a new MIG layout."""
    may_list_some: bool = False
    """It can be set to leave GPUs out, so it never hides those that another source lists."""
    warm_up_reads: int = 0
    """How many of its first readings may lack the profiling fields."""


# The best source comes first.
SOURCES: Final = {
    "nvml": SourceType("nvml:NvmlSource", calls_driver=True),
    "dcgm-exporter": SourceType("exporter:ExporterSource", may_list_some=True, caches=True),
    "dcgmi": SourceType(
        "dcgmi:DcgmiSource", runs_program=True, caches=True, stale_inventory=True, warm_up_reads=2
    ),
    "nvidia-smi": SourceType("smi:SmiSource", runs_program=True, driver_fallback=True),
}
