"""The steps that bring an older checkpoint up to the current format.

A step changes the decoded lists and dicts in place. It imports nothing from the engine, because
positions, sentences and codes must stay as they were in its format. Never edit a released step.
"""

import re
from collections.abc import Callable
from typing import Any

_FORMAT_1_CODES = {
    "the driver has lost it": "lost",
    "it is gone from the node's list of GPUs": "gone",
    "a row remap failed": "row_remap_failed",
    "it has uncorrectable ECC errors": "ecc_uncorrected_volatile",
    "its lifetime count of uncorrectable ECC errors rose": "ecc_uncorrected_lifetime",
    "it is being throttled for heat": "thermal_throttling",
    "a row remap is pending": "row_remap_pending",
    "its PCIe link is replaying packets": "pcie_replays",
    "its correctable ECC errors keep rising": "ecc_corrected_rising",
}


def _health_sentences_to_codes(memory: list[Any]) -> None:
    """Format 1 stored each cause of bad health as its English sentence."""
    for node in memory[3].values():
        open_findings, gpus = node[4][0], node[10]
        for uuid, gpu in gpus.items():
            if (faults := gpu[2][7]) is None:
                continue
            sentences = _causes(faults)
            latched, warnings, heat = faults[:3]
            faults[0] = list(dict.fromkeys(_code(s, "unrecognized_fault") for s in latched))
            faults[1] = {_code(s, "unrecognized_warning"): at_ms for s, at_ms in warnings.items()}
            if readings := re.fullmatch(r"it reached (\d+) °C, and its limit is (\d+)", heat):
                faults[2] = "overheated"
                faults += map(int, readings.groups())
            elif heat:
                faults[2] = "thermal_throttling"
            if entry := open_findings.get(f"health {uuid}"):
                entry[0]["health_codes"] = codes = _causes(faults)
                # With its fingerprint converted too, the finding does not look changed.
                entry[1] = entry[1].replace(repr(sentences), repr(codes), 1)


def _causes(faults: list[Any]) -> tuple[str, ...]:
    latched, warnings, heat = faults[:3]
    return (*latched, *filter(None, [heat]), *warnings)


def _code(sentence: str, otherwise: str) -> str:
    if xid := re.fullmatch(r"XID (\d+)( \(.*\))?", sentence):
        return f"xid_{xid[1]}"
    if xid := re.fullmatch(r"its last error was XID (\d+).*, of unknown age", sentence):
        return f"xid_{xid[1]}_unknown_age"
    return _FORMAT_1_CODES.get(sentence, otherwise)


def _widen_slices(memory: list[Any]) -> None:
    """Format 2 has four more signals in each slice: three readings, and a share of time."""
    for node in memory[3].values():
        for gpu in node[10].values():
            for device in (*gpu[4], *gpu[14]):
                account, former_holders = device[5], device[9]
                account[4] = _widened(account[4])
                for assessment in filter(None, (device[2], *(each[2] for each in former_holders))):
                    assessment[4] = _widened(assessment[4])


def _widened(slices: bytes) -> bytes:
    added = b"\xff\xff" * 3 + b"\x00\x00"
    return b"".join(slices[start : start + 40] + added for start in range(0, len(slices), 40))


def _to_format_2(memory: list[Any]) -> None:
    _health_sentences_to_codes(memory)
    _widen_slices(memory)


MIGRATIONS: tuple[Callable[[list[Any]], None], ...] = (_to_format_2,)
"""The first step turns format 1 into format 2, and so on. Appending one raises the version."""
