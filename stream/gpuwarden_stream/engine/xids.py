"""The action that each XID needs, according to NVIDIA's catalog. Other XIDs need none."""

APPLICATION = frozenset({11, 13, 25, 31, 32, 43, 45, 69, 80})
"""The application's own fault. These are recorded against the holder."""

RESTART = frozenset(
    {8, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, 88, 89, 94, 139}
    | {*range(82, 87), *range(96, 106), *range(126, 136)}
    # The power cable and NVLink codes have procedures of their own, and are not always fatal.
    | {54, *range(144, 151), 154}
)

RESET = frozenset(
    {46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
)
"""The GPU needs a reset, or the node a reboot."""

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
}


def describe(code: int) -> str:
    return f"XID {code} ({_MEANINGS[code]})" if code in _MEANINGS else f"XID {code}"
