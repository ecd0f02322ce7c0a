"""The wall clock. The engine has no clock, and services ask the fleet view."""

import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000
