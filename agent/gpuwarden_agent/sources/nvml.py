"""The driver's own library, NVML, with a thread for each GPU so that a hung one stalls no other."""

import asyncio
import logging
import os
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Final

import pynvml

from gpuwarden_agent.sources.base import NodeReading, SourceContext
from gpuwarden_agent.sources.call_thread import CallThread
from gpuwarden_agent.sources.nvml_events import NvmlEvents
from gpuwarden_agent.sources.nvml_gpu import GpuReading, NvmlGpu
from gpuwarden_common.duplicates import tell_apart
from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_common.limits import GPUS_PER_NODE_MAX

log = logging.getLogger(__name__)

_OPEN_TIMEOUT_SECONDS: Final = 30
_ISLANDS_EVERY_READS: Final = 60
_KERNEL_GPUS: Final = "/proc/driver/nvidia/gpus"
_REMEDIES: Final = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 is not installed. Install the NVIDIA driver; in a container, use the "
        "NVIDIA runtime."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA kernel driver is not loaded. Load it, or run on a node that has a GPU."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The NVIDIA library and kernel driver differ in version. Reboot to finish the upgrade, or "
        "restart this process if that is done."
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "NVML may not open /dev/nvidia*. Grant access to them.",
}


class NvmlSource:
    name = "nvml"

    def __init__(self, context: SourceContext) -> None:
        self._interval_seconds = context.interval_seconds
        self._timeout_seconds = min(max(0.3 * context.interval_seconds, 2), 5)
        self._library = CallThread("nvml")
        self._topology = CallThread("nvml-topology")
        self._workers: list[CallThread] = []
        self._gpus: list[NvmlGpu] = []
        self._opened_with: tuple[int, list[str]] | None = None
        self._events: NvmlEvents | None = None
        self._broken = False
        self._tell_xids = context.tell_xids
        self._had_xid: set[str] = set()
        self._islands: dict[str, int] = {}
        self._islands_due = 0
        self._errors: dict[int, str] = {}

    async def read(self) -> NodeReading:
        await self._refresh()
        polls = await asyncio.gather(*map(self._read_gpu, self._gpus, self._workers))
        self._log_changes(polls)
        samples = [polled.sample for polled in polls if polled.sample]
        stuck = any(worker.busy for worker in self._workers)
        telling = any(polled.answered or (polled.sample and polled.sample.lost) for polled in polls)
        self._broken = not telling and not stuck
        if self._broken or not samples:
            cause = polls[0].error if polls else "it finds none"
            raise SourceUnavailable(
                f"NVML reads no GPU: {cause}. Check that nvidia-smi works here."
            )
        await self._refresh_islands(polls)
        for sample in samples:
            sample.nvlink_island = self._islands.get(sample.uuid)
        tell_apart(samples)
        reading = NodeReading(
            self.name,
            samples,
            lists_all_gpus=len(samples) == len(polls),
            minors={gpu.uuid: gpu.minor for gpu in self._gpus if gpu.minor is not None},
            buses={gpu.uuid: gpu.bus for gpu in self._gpus if gpu.bus},
            lists_all_instances=True,
            xids_watched=frozenset(gpu.uuid for gpu in self._gpus if gpu.xids_watched),
        )
        devices = [device for sample in samples for device in sample.instances or [sample]]
        if any(device.process_count is not None for device in devices):
            reading.processes = [process for polled in polls for process in polled.processes]
        for polled in polls:
            reading.dropped.update(polled.dropped)
        return reading

    async def close(self) -> None:
        if self._events:
            self._events.stop()
        if self._opened_with and self._quiet():
            with suppress(TimeoutError):
                await self._library.call(self._shut_down, self._timeout_seconds)
        for worker in (self._library, self._topology, *self._workers):
            worker.stop()

    async def _refresh(self) -> None:
        """Open the library, or open it again if the GPUs have changed."""
        with suppress(TimeoutError):
            if self._opened_with and not self._library.busy:
                self._broken |= await self._library.call(self._changed, self._timeout_seconds)
        if self._opened_with is None or (self._broken and self._quiet() and not self._library.busy):
            try:
                reopen = partial(self._open, asyncio.get_running_loop())
                count = await self._library.call(reopen, _OPEN_TIMEOUT_SECONDS)
            except TimeoutError:
                raise SourceUnavailable(
                    "NVML hangs as it starts. Look in the kernel log for a driver fault."
                ) from None
            except pynvml.NVMLError as error:
                other = f"NVML does not start: {error}. Check that nvidia-smi works here."
                raise SourceUnavailable(_REMEDIES.get(error.value, other)) from None
            self._broken, self._islands_due = False, 0
            self._resize(count)
        elif len(self._gpus) != self._opened_with[0]:
            self._resize(self._opened_with[0])  # It opened after we had stopped waiting.

    def _resize(self, count: int) -> None:
        if count != len(self._gpus):
            self._gpus = [NvmlGpu(index, self._interval_seconds) for index in range(count)]
        self._workers += [CallThread(f"nvml-{index}") for index in range(len(self._workers), count)]

    def _quiet(self) -> bool:
        """Shutting the library down under a call that is still inside it could crash."""
        return not any(worker.busy for worker in (self._topology, *self._workers))

    async def _read_gpu(self, gpu: NvmlGpu, worker: CallThread) -> GpuReading:
        events = self._events.handle if self._events else None
        read = partial(gpu.read, events, had_xid=gpu.uuid in self._had_xid)
        self._had_xid.discard(gpu.uuid)
        try:
            return await worker.call(read, self._timeout_seconds)
        except TimeoutError:
            return gpu.unanswered("a call to the driver hangs")

    async def _refresh_islands(self, polls: list[GpuReading]) -> None:
        self._islands_due -= 1
        if self._islands_due > 0:
            return
        self._islands_due = _ISLANDS_EVERY_READS
        healthy = [gpu for gpu, polled in zip(self._gpus, polls, strict=True) if polled.answered]
        with suppress(TimeoutError):
            find = partial(_find_islands, healthy)
            self._islands = await self._topology.call(find, self._timeout_seconds)

    def _log_changes(self, polls: list[GpuReading]) -> None:
        errors = {index: polled.error for index, polled in enumerate(polls) if polled.error}
        for index in errors.keys() | self._errors.keys():
            if index not in errors:
                log.info("GPU %d answers again.", index)
                self._islands_due = 0
            elif errors[index] != self._errors.get(index):
                log.warning("GPU %d has no readings: %s. See the kernel log.", index, errors[index])
        self._errors = errors

    def _note_xids(self, xids: dict[str, list[int]]) -> None:
        self._had_xid.update(xids)
        self._tell_xids(self.name, xids)

    # The rest runs on the library's thread.

    def _open(self, loop: asyncio.AbstractEventLoop) -> int:
        self._shut_down()
        pynvml.nvmlInit()
        try:
            inventory = _inventory()
        except pynvml.NVMLError:
            pynvml.nvmlShutdown()
            raise
        with suppress(pynvml.NVMLError):
            self._events = NvmlEvents(
                lambda: self._gpus, lambda xids: loop.call_soon_threadsafe(self._note_xids, xids)
            )
        self._opened_with = inventory
        return inventory[0]

    def _shut_down(self) -> None:
        if self._opened_with is None:
            return
        events, self._events, self._opened_with = self._events, None, None
        with suppress(pynvml.NVMLError):
            if events:
                events.free()
        for gpu in self._gpus:
            with suppress(pynvml.NVMLError):
                gpu.release()
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _changed(self) -> bool:
        try:
            return _inventory() != self._opened_with
        except pynvml.NVMLError:
            return False


def _inventory() -> tuple[int, list[str]]:
    """NVML may keep the count that it saw at its start, so the kernel's list is watched too."""
    try:
        in_kernel = sorted(os.listdir(_KERNEL_GPUS))  # noqa: PTH208
    except OSError:
        in_kernel = []
    return min(pynvml.nvmlDeviceGetCount(), GPUS_PER_NODE_MAX), in_kernel


def _find_islands(gpus: list[NvmlGpu]) -> dict[str, int]:
    """Number each island by its lowest index. A GPU with no NVLink peer is an island alone."""
    islands = {gpu.uuid: gpu.index for gpu in gpus}
    for one, other in combinations(gpus, 2):
        joined = {islands[one.uuid], islands[other.uuid]}
        if len(joined) == 1:
            continue
        try:
            status = pynvml.nvmlDeviceGetP2PStatus(
                one.handle, other.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            )
        except pynvml.NVMLError:
            return {}
        if status == pynvml.NVML_P2P_STATUS_OK:
            islands = {uuid: min(joined) if n in joined else n for uuid, n in islands.items()}
    return islands
