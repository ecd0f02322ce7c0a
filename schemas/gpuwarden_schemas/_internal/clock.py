"""The wall clock. The engine has none, and the server's parts ask the fleet."""

import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000
