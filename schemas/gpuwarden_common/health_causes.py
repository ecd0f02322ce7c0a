"""Every cause of bad health, in one table. The engine, the rules page and the runbook all use it.

Codes are stored in checkpoints and published, so they never change. Sentences are only shown, and
may be reworded freely.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Final

from gpuwarden_common import xids
from gpuwarden_schemas import Health

REMEDIES: Final = {
    "": "",
    "restart_job": "Restart the job if it has failed.",
    "reset_gpu": "Drain the node, then reset the GPU or reboot.",
    "reboot": "Drain the node, then reboot it.",
    "replace": "Drain the node, and replace the GPU.",
}
"""From the mildest to the worst. A cause that lies outside the GPU, such as heat, has none."""


class Clears(Flag):
    """What ends a cause. Any one of a cause's flags is enough."""

    RESET = auto()
    ACK = auto()
    READING = auto()
    ANSWERING = auto()
    COOLING = auto()
    QUIET = auto()


@dataclass(frozen=True)
class Cause:
    """A row of the table. The sentence may use `{celsius}` and `{limit}`.

    `check` is what a person should look at besides the remedy. With `slows`, the GPU works on, but
    more slowly.
    """

    code: str
    state: Health
    clears: Clears
    remedy: str
    sentence: str
    evidence: str
    check: str = ""
    slows: bool = False


CAUSES: dict[str, Cause] = {}


def _add(
    code: str,
    state: Health,
    clears: Clears,
    remedy: str,
    sentence: str,
    evidence: str = "",
    check: str = "",
    slows: bool = False,
) -> str:
    CAUSES[code] = Cause(code, state, clears, remedy, sentence, evidence, check, slows)
    return code


def worst_remedy(codes: Iterable[str]) -> str:
    """Return the remedy that covers all of these causes. Codes of a newer release are skipped."""
    remedies = (CAUSES[code].remedy for code in codes if code in CAUSES)
    return max(remedies, key=list(REMEDIES).index, default="")


def advice(codes: Iterable[str]) -> str:
    """Return what to do about these causes, in sentences."""
    causes = [CAUSES[code] for code in codes if code in CAUSES]
    remedy = worst_remedy(cause.code for cause in causes)
    action = REMEDIES[remedy]
    if remedy in ("reset_gpu", "reboot") and all(cause.state != "CRIT" for cause in causes):
        action = f"When it is next free, {'reboot' if remedy == 'reboot' else 'reset the GPU'}."
    return " ".join(filter(None, dict.fromkeys([*(cause.check for cause in causes), action])))


_LATCHED = Clears.RESET | Clears.ACK
_ABSENT = _LATCHED | Clears.ANSWERING
_LEVEL = Clears.READING | Clears.ACK
_SLOT = "Check the card's slot and riser."
_POWER = "Check the node's power supplies and cables."
_COOLING = "Check the node's cooling."

# fmt: off
LOST = _add("lost", "CRIT", _ABSENT, "reboot",
    "the driver has lost it", "The driver reports that it has lost the GPU.")
GONE = _add("gone", "CRIT", _ABSENT, "reboot",
    "it is gone from the node's list of GPUs",
    "For 3 minutes it is missing from a list of all GPUs, or from an exporter that still lists "
    "another GPU of its pod or job.")
UNRESPONSIVE = _add("unresponsive", "CRIT", _ABSENT, "reboot",
    "it has stopped answering, while other GPUs on its node answer",
    "For 3 minutes it times out or gives only errors, while another GPU on its node answers.")
RECOVERY = {
    "reset": _add("recovery_reset", "CRIT", _LATCHED, "reset_gpu",
        "the driver asks for a reset", "The driver's recovery action is Reset."),
    "reboot": _add("recovery_reboot", "CRIT", _LATCHED, "reboot",
        "the driver asks for a reboot", "The driver's recovery action is Reboot."),
    "drain_and_reset": _add("recovery_drain_and_reset", "CRIT", _LATCHED, "reset_gpu",
        "the driver asks for a reset before it takes new work",
        "The driver's recovery action is Drain and Reset."),
    "drain_p2p": _add("recovery_drain_p2p", "WARN", Clears.QUIET, "restart_job",
        "the driver asks for its peer-to-peer traffic to stop",
        "The driver's recovery action is Drain P2P."),
    "recover_imex_domain": _add("recovery_imex_domain", "WARN", Clears.QUIET, "restart_job",
        "the driver asks for its IMEX domain to be recovered",
        "The driver's recovery action is Recover IMEX Domain.", "Check the IMEX service."),
}
"""The code of each recovery action."""
LINK_FATAL = _add("link_error_fatal", "CRIT", _LATCHED, "reset_gpu",
    "a link error made the driver ask for recovery",
    "XID 154 comes with one of XIDs 144 to 150 or 159, and the recovery action cannot be read.")
REMAP_FAILED = _add("row_remap_failed", "CRIT", Clears.READING, "replace",
    "a row remap failed", "The driver's flag for a failed row remap is set.")
ECC_VOLATILE = _add("ecc_uncorrected_volatile", "CRIT", _LEVEL, "reset_gpu",
    "it has uncorrectable ECC errors", "The volatile count of uncorrectable ECC errors is above 0.")
ECC_LIFETIME = _add("ecc_uncorrected_lifetime", "CRIT", _LATCHED, "reset_gpu",
    "its lifetime count of uncorrectable ECC errors rose",
    "The lifetime count of uncorrectable ECC errors rises.")
ROWS_UNCORRECTED = _add("rows_remapped_uncorrected", "CRIT", _LATCHED, "reset_gpu",
    "it remapped a row after an uncorrectable error",
    "The count of rows remapped for uncorrectable errors rises.")
PAGES_UNCORRECTED = _add("pages_retired_uncorrected", "CRIT", _LATCHED, "reset_gpu",
    "it retired a page after an uncorrectable error",
    "The count of pages retired for uncorrectable errors rises.")
PAGES_EXHAUSTED = _add("pages_retired_limit", "CRIT", Clears.ACK, "replace",
    "it has retired nearly as many memory pages as it can",
    "It has retired 60 pages or more. A GPU can retire about 64.")
OVERHEATED = _add("overheated", "HOT", Clears.COOLING, "",
    "it reached {celsius} °C, and its limit is {limit} °C",
    "The temperature reaches its limit.", _COOLING, slows=True)
THROTTLED = _add("thermal_throttling", "HOT", Clears.COOLING, "",
    "it is being throttled for heat", "Thermal throttling lasts for 5 minutes.", _COOLING,
    slows=True)
POWER_BRAKE = _add("power_brake", "WARN", Clears.QUIET, "",
    "the node's power brake is slowing it down",
    "The power brake (clock reason 0x80) is on for most of the time, for 5 minutes or more.",
    _POWER, slows=True)
HARDWARE_SLOWDOWN = _add("hardware_slowdown", "WARN", Clears.QUIET, "",
    "a hardware slowdown has cut its clocks",
    "Hardware slowdown (clock reason 0x8) lasts as long, and is not put down to heat or the brake.",
    _POWER, slows=True)
PCIE_NARROW = _add("pcie_link_narrow", "WARN", _LEVEL, "reboot",
    "its PCIe link is narrower than it should be",
    "For 3 minutes under load, its PCIe link is narrower than it once was, or than its siblings'.",
    _SLOT, slows=True)
NVLINK_DOWN = _add("nvlink_down", "WARN", _LEVEL, "reset_gpu",
    "an NVLink that was up is down", "For 3 minutes, fewer NVLinks are up than before.", slows=True)
REMAP_PENDING = _add("row_remap_pending", "WARN", Clears.QUIET, "reset_gpu",
    "a row remap is pending", "The driver's flag for a pending row remap is set.")
RETIREMENT_PENDING = _add("page_retirement_pending", "WARN", Clears.QUIET, "reset_gpu",
    "a page retirement is pending", "The driver's flag for a pending page retirement is set.")
PCIE_REPLAYS = _add("pcie_replays", "WARN", Clears.QUIET, "",
    "its PCIe link is replaying packets", "The count of PCIe replays rises.", _SLOT)
ECC_CORRECTED = _add("ecc_corrected_rising", "WARN", Clears.QUIET, "",
    "its correctable ECC errors keep rising",
    "Correctable ECC errors rise in three windows in a row.",
    "Watch it, and test its memory when it is next free.")
# Only a migrated checkpoint has these two. With no evidence, they are left out of the docs.
_add("unrecognized_fault", "CRIT", _LATCHED, "reset_gpu",
    "an earlier release recorded a fault that this one cannot name")
_add("unrecognized_warning", "WARN", Clears.QUIET, "", "an earlier release recorded a warning")
# fmt: on

_XID_GROUPS: Final[list[tuple[frozenset[int], Health, Clears, str, str]]] = [
    (xids.REBOOT, "CRIT", _LATCHED, "reboot", ""),
    (xids.RESET, "CRIT", _LATCHED, "reset_gpu", ""),
    (xids.LINK_ERRORS | {xids.RECOVERY_ACTION_CHANGED}, "WARN", Clears.QUIET, "reset_gpu", ""),
    (frozenset({xids.POWER_CABLE}), "WARN", Clears.QUIET, "", _POWER),
    (xids.RESTART, "WARN", Clears.QUIET, "restart_job", ""),
]
XID = {
    xid: _add(f"xid_{xid}", state, clears, remedy, xids.describe(xid), check=check)
    for group, state, clears, remedy, check in _XID_GROUPS
    for xid in sorted(group)
}
"""The code of each XID that affects health."""
XID_OF_UNKNOWN_AGE = {
    xid: _add(
        f"xid_{xid}_unknown_age",
        "WARN",
        Clears.QUIET,
        "",
        f"its last error was {xids.describe(xid)}, of unknown age",
        check="Look in the kernel log for when it happened.",
    )
    for xid in XID
}
"""The same, for an XID that was already in DCGM or the kernel log when the GPU was first seen."""
