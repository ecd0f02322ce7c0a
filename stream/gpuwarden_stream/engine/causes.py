"""Every cause of bad health, in one table.

Codes are stored in checkpoints and published, so they never change. Sentences are only shown, and
may be reworded freely.
"""

from dataclasses import dataclass

from gpuwarden_schemas import Health
from gpuwarden_stream.engine import xids


@dataclass(frozen=True)
class Cause:
    """A row of the table. The sentence may use `{celsius}` and `{limit}`."""

    code: str
    state: Health
    sentence: str


CAUSES: dict[str, Cause] = {}


def _add(code: str, state: Health, sentence: str) -> str:
    CAUSES[code] = Cause(code, state, sentence)
    return code


LOST = _add("lost", "CRIT", "the driver has lost it")
GONE = _add("gone", "CRIT", "it is gone from the node's list of GPUs")
REMAP_FAILED = _add("row_remap_failed", "CRIT", "a row remap failed")
ECC_VOLATILE = _add("ecc_uncorrected_volatile", "CRIT", "it has uncorrectable ECC errors")
ECC_LIFETIME = _add(
    "ecc_uncorrected_lifetime", "CRIT", "its lifetime count of uncorrectable ECC errors rose"
)
OVERHEATED = _add("overheated", "HOT", "it reached {celsius} °C, and its limit is {limit} °C")
THROTTLED = _add("thermal_throttling", "HOT", "it is being throttled for heat")
REMAP_PENDING = _add("row_remap_pending", "WARN", "a row remap is pending")
PCIE_REPLAYS = _add("pcie_replays", "WARN", "its PCIe link is replaying packets")
ECC_CORRECTED = _add("ecc_corrected_rising", "WARN", "its correctable ECC errors keep rising")
# Only a migrated checkpoint has these two.
_add("unrecognized_fault", "CRIT", "an earlier release recorded a fault that this one cannot name")
_add("unrecognized_warning", "WARN", "an earlier release recorded a warning")

XID = {
    xid: _add(f"xid_{xid}", "CRIT" if xid in xids.RESET else "WARN", xids.describe(xid))
    for xid in sorted(xids.RESET | xids.RESTART)
}
"""The code of each XID that affects health."""
XID_OF_UNKNOWN_AGE = {
    xid: _add(
        f"xid_{xid}_unknown_age", "WARN", f"its last error was {xids.describe(xid)}, of unknown age"
    )
    for xid in XID
}
"""The same, for an XID that DCGM already showed when the GPU was first seen."""
