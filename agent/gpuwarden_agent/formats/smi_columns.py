"""The columns of `nvidia-smi --query-gpu`, and the headings that they go by."""

import re
from typing import Final

from gpuwarden_agent.formats.fields import BY_KEY

_KEYS: Final = {
    "utilization.gpu": "gpu_util_percent",
    "utilization.encoder": "encoder_percent",
    "utilization.decoder": "decoder_percent",
    "memory.total": "memory_total_mib",
    "memory.reserved": "memory_reserved_mib",
    "memory.used": "memory_used_mib",
    "memory.free": "memory_free_mib",
    "temperature.gpu": "temperature_celsius",
    "power.draw": "power_watts",
    "power.limit": "power_requested_watts",
    "enforced.power.limit": "power_limit_watts",
    "ecc.errors.corrected.volatile.total": "ecc_corrected_volatile",
    "ecc.errors.uncorrected.volatile.total": "ecc_uncorrected_volatile",
    "ecc.errors.corrected.aggregate.total": "ecc_corrected_lifetime",
    "ecc.errors.uncorrected.aggregate.total": "ecc_uncorrected_lifetime",
    "remapped_rows.correctable": "rows_remapped_corrected",
    "remapped_rows.uncorrectable": "rows_remapped_uncorrected",
    "remapped_rows.pending": "row_remap_pending",
    "remapped_rows.failure": "row_remap_failed",
    "clocks_event_reasons.active": "throttle_reasons",
    "temperature.gpu.tlimit": "margin_celsius",
    "clocks.current.sm": "sm_clock_mhz",
    "clocks.max.sm": "sm_clock_max_mhz",
    "pcie.link.width.current": "pcie_link_width",
    "pcie.link.width.max": "pcie_link_width_max",
    "retired_pages.single_bit_ecc.count": "pages_retired_corrected",
    "retired_pages.double_bit.count": "pages_retired_uncorrected",
    "retired_pages.pending": "page_retirement_pending",
    "gpu_recovery_action": "recovery_action",
}
COLUMNS: Final = {name: BY_KEY[key] for name, key in _KEYS.items()}
"""The readings that gpuwarden uses, by nvidia-smi's present name for each."""

IDENTITY_COLUMNS: Final = ("index", "uuid", "name", "pci.bus_id", "mig.mode.current", "serial")

REASON_BITS: Final = {
    "clocks_event_reasons.gpu_idle": 0x1,
    "clocks_event_reasons.applications_clocks_setting": 0x2,
    "clocks_event_reasons.sw_power_cap": 0x4,
    "clocks_event_reasons.hw_slowdown": 0x8,
    "clocks_event_reasons.sync_boost": 0x10,
    "clocks_event_reasons.sw_thermal_slowdown": 0x20,
    "clocks_event_reasons.hw_thermal_slowdown": 0x40,
    "clocks_event_reasons.hw_power_brake_slowdown": 0x80,
}
"""The columns that say Active or Not Active for one bit of `clocks_event_reasons.active`."""

STAND_INS: Final = {
    "power.draw.average": "power.draw",
    "power.draw.instant": "power.draw",
    "clocks.current.graphics": "clocks.current.sm",
    "clocks.max.graphics": "clocks.max.sm",
}
"""Columns that are read in the absence of another, best first."""

_ALIASES: Final = {
    "gpu_uuid": "uuid",
    "gpu_name": "name",
    "gpu_bus_id": "pci.bus_id",
    "gpu_serial": "serial",
    "clocks.sm": "clocks.current.sm",
    "clocks.gr": "clocks.current.graphics",
    "clocks.max.gr": "clocks.max.graphics",
    "retired_pages.sbe": "retired_pages.single_bit_ecc.count",
    "retired_pages.dbe": "retired_pages.double_bit.count",
    "remapped_rows.sbe": "remapped_rows.correctable",
    "remapped_rows.dbe": "remapped_rows.uncorrectable",
    "gpu.power.draw.average": "power.draw.average",
    "gpu.power.draw.instant": "power.draw.instant",
    "gpu.power.requested_limit": "power.limit",
    "gpu.power.current_limit": "enforced.power.limit",
}
_BY_LETTERS: Final = {
    re.sub(r"[\W_]", "", name): _ALIASES.get(name, name)
    for name in (*COLUMNS, *IDENTITY_COLUMNS, *REASON_BITS, *STAND_INS, *_ALIASES)
}
# What people write in a header of their own, by its letters and without a leading "gpu".
_OWN_HEADINGS: Final = {
    "index": r"(?<=gpu)id|index|idx",
    "utilization.gpu": r"(util|utili[sz]ation|(?<=gpu)usage)(gpu)?(pct|percent|percentage)?",
    "memory.used": r"((mem|memory|vram|fb)used|used(mem|memory|vram))(mi?b)?",
    "memory.free": r"((mem|memory|vram|fb)free|free(mem|memory|vram))(mi?b)?",
    "memory.total": r"((mem|memory|vram|fb)total|total(mem|memory|vram))(mi?b)?",
    "temperature.gpu": r"(temp|temperature)(gpu)?(c|celsius)?",
    "power.draw": r"power(draw|usage)?(w|watts)?",
    "power.limit": r"power(limit|cap)(w|watts)?",
    "clocks.current.sm": r"(smclock|clocks?sm)(mhz)?",
    "pcie.link.width.current": r"pcie(link)?width",
    "gpu_recovery_action": r"recoveryaction",
}
_OTHER_UNIT: Final = re.compile(r"[\[(]\W*([kg]i?b|b|bytes|[mk]w|ghz|f|ratio)[\])]")


def column_name(heading: str) -> str:
    """Return the present name of a column that is headed, say, `utilization.gpu [%]`."""
    heading = heading.strip().lower()
    if _OTHER_UNIT.search(heading):
        return heading
    name = re.sub(r"\s*[\[(].*", "", heading)
    letters = re.sub(r"[\W_]", "", name).replace("clocksthrottle", "clocksevent")
    return _BY_LETTERS.get(letters, name)


def guess_column(heading: str) -> str | None:
    """Return the column that a heading of somebody's own, such as `gpu_util`, stands for."""
    letters = re.sub(r"[\W_]", "", column_name(heading))
    fitting = (c for c, own in _OWN_HEADINGS.items() if re.fullmatch(f"(gpu)?({own})", letters))
    column = next(fitting, None)
    return None if "%" in heading and column != "utilization.gpu" else column
