"""The causes of waste. Each wasted second has exactly one."""

from typing import Final

NEVER_USED: Final = "never_used"
HARDWARE: Final = "hardware"

WASTE_CAUSES: Final = ("idle", "stalled", NEVER_USED, HARDWARE)
"""`idle` and `stalled` are the time under those verdicts. The others are known only afterwards."""
