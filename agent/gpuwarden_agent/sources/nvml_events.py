"""Waits for NVML's XID events, on a thread of its own."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event, Thread
from typing import Any, Final

import pynvml

from gpuwarden_agent.sources.nvml_gpu import NvmlGpu

# Nothing can interrupt a wait, so a longer one delays the stop. A shorter one costs CPU.
_WAIT_MS: Final = 500
# A wait returns at once in a storm of XIDs, and for as long as the driver fails.
_ROUND_SECONDS_MIN: Final = 0.04
_EVENTS_PER_ROUND_MAX: Final = 1000


class NvmlEvents:
    """An event set. Its thread calls `tell` with the codes that each UUID has just had."""

    def __init__(
        self, gpus: Callable[[], Sequence[NvmlGpu]], tell: Callable[[dict[str, list[int]]], object]
    ) -> None:
        self.handle = pynvml.nvmlEventSetCreate()
        self._gpus = gpus
        self._tell = tell
        self._stopping = Event()
        self._thread = Thread(target=self._serve, name="nvml-events", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def free(self) -> None:
        """Block until the thread has left the library, because it uses the set until then."""
        self.stop()
        self._thread.join()
        pynvml.nvmlEventSetFree(self.handle)

    def _serve(self) -> None:
        started = 0.0
        while not self._stopping.wait(started + _ROUND_SECONDS_MIN - time.monotonic()):
            started = time.monotonic()
            if xids := self._wait():
                with suppress(RuntimeError):  # The event loop has closed during the wait.
                    self._tell(xids)

    def _wait(self) -> dict[str, list[int]]:
        """Wait for one event, and take those that are queued behind it."""
        events: list[Any] = []
        with suppress(pynvml.NVMLError):  # An empty queue is a timeout.
            while len(events) < _EVENTS_PER_ROUND_MAX:
                events.append(pynvml.nvmlEventSetWait_v2(self.handle, 0 if events else _WAIT_MS))
        xids: dict[str, list[int]] = {}
        if events:
            uuids = {_address(gpu.handle): gpu.uuid for gpu in self._gpus() if gpu.handle}
            for event in events:
                if uuid := uuids.get(_address(event.device)):
                    xids.setdefault(uuid, []).append(min(event.eventData, 2**32))
        return xids


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
