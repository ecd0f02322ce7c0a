"""The action that each XID needs, according to NVIDIA's catalog. Other XIDs need none."""

APPLICATION = frozenset({11, 13, 25, 31, 32, 43, 45, 69, 80})
"""The application's own fault. These are recorded against the holder."""

RESTART = frozenset(
    {8, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, 88, 89, 94, 139}
    | {*range(82, 87), *range(96, 106), *range(126, 136)}
)

LINK_ERRORS = frozenset({*range(144, 151), 159})
"""NVLink and chip-to-chip errors. Whether one is fatal depends on details that its code lacks."""

RECOVERY_ACTION_CHANGED = 154
"""The code alone does not say to what, and the driver also sends it for a change back to none."""

POWER_CABLE = 54

REBOOT = frozenset({79, 151})

RESET = frozenset({46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158})

_MEANINGS = {
    48: "double-bit ECC error",
    54: "power cable",
    64: "row remap failed",
    74: "NVLink error",
    79: "fallen off the bus",
    94: "contained memory error",
    95: "uncontained memory error",
    119: "GSP timeout",
    120: "GSP error",
    **dict.fromkeys(range(144, 151), "NVLink error"),
    154: "recovery action changed",
    159: "chip-to-chip link error",
}


def describe(code: int) -> str:
    return f"XID {code} ({_MEANINGS[code]})" if code in _MEANINGS else f"XID {code}"
