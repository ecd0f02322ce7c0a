"""Words for the causes of waste, shared by `status`, `cost` and `replay`."""

from collections.abc import Mapping

from gpuwarden_common.text import cents, hours
from gpuwarden_common.waste import HARDWARE
from gpuwarden_sinks.fleet.totals import WasteSum


def cause_name(cause: str) -> str:
    return cause.replace("_", " ")


def by_cause(amounts: Mapping[str, str]) -> str:
    """Return `$3.00 idle, $1.00 stalled, and $9.00 lost to hardware faults`."""
    own = ", ".join(f"{text} {cause_name(c)}" for c, text in amounts.items() if c != HARDWARE)
    lost = f"{amounts[HARDWARE]} lost to hardware faults" if HARDWARE in amounts else ""
    return ", and ".join(filter(None, (own, lost)))


def waste_cell(waste: WasteSum) -> str | None:
    """Return the dollars, or the GPU-hours where there is no price."""
    if not waste.gpu_hours:
        return None
    return f"{hours(waste.gpu_hours)} GPU-h" if waste.cost_usd is None else cents(waste.cost_usd)


def causes_line(sums: Mapping[str, WasteSum]) -> str:
    cells = {cause: cell for cause, waste in sums.items() if (cell := waste_cell(waste))}
    return f"By cause: {by_cause(cells)}."
