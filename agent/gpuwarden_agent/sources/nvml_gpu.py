"""One GPU through NVML. Every call here may block, so all run on that GPU's own thread."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

import pynvml

from gpuwarden_agent.formats.fields import BY_KEY, UNRESPONSIVE, Dropped, Readings, is_unresponsive
from gpuwarden_agent.formats.samples import gpu_sample, mig_sample
from gpuwarden_agent.sources.base import GpuProcess
from gpuwarden_agent.sources.nvml_profiler import Profiler
from gpuwarden_agent.sources.nvml_queries import (
    LOAD,
    MEMORY,
    SLOW,
    TRAFFIC,
    WHOLE_GPU,
    Query,
    compute_processes,
    mps_clients,
)
from gpuwarden_schemas import GpuSample, MigSample

T = TypeVar("T")

_SLOW_EVERY_READS: Final = 6
_LOST: Final = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_ABSENT: Final = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_REFUSED: Final = (*_ABSENT, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_PROFILE: Final = re.compile(r"MIG (?:\d+c\.)?(\S+)$")


class _Lost(Exception):
    """The driver has lost the GPU. `value` is NVML's error."""

    def __init__(self, value: int) -> None:
        self.value = value


@dataclass(frozen=True)
class _Instance:
    id: int
    uuid: str
    profile: str


@dataclass
class GpuReading:
    """One GPU's reading. `sample` is None while its UUID is unknown, and `error` says why."""

    sample: GpuSample | None
    answered: bool = False
    error: str = ""
    processes: list[GpuProcess] = field(default_factory=list)
    dropped: Dropped = field(default_factory=Dropped)


class NvmlGpu:
    """The GPU at one index. It remembers its identity, in case the driver stops giving it."""

    def __init__(self, index: int, interval_seconds: float) -> None:
        self.index = index
        self.uuid = ""
        self.minor: int | None = None
        self.handle: Any = None
        self.xids_watched = False
        self.bus = ""
        self._model = ""
        self._serial = ""
        self._lost = False
        self._failed: set[str] = set()
        self._identified = False
        self._instances: dict[str, _Instance] = {}
        self._profiler = Profiler(span_seconds_max=max(3 * interval_seconds, 3))
        self._can_profile = False
        self._unsupported: set[Query] = set()
        self._reads_until_slow = 0
        self._slow: Readings = {}
        self._ecc: tuple[float | None, ...] = ()
        self._dropped = Dropped()

    def read(self, events: Any, had_xid: bool) -> GpuReading:
        """Read the GPU, and register it with the event set `events` if it is not yet."""
        self._dropped, self._failed = Dropped(), set()
        code = None
        try:
            if not self._identified:
                self._identify()
            polled = self._poll(events, had_xid)
        except (_Lost, pynvml.NVMLError) as error:
            code = error.value
            self._lost |= code in _LOST
            polled = GpuReading(None, error="the driver has lost it" if self._lost else str(error))
        if polled.answered:
            self._lost = False
            return polled
        # A reset or a replacement may give the index a new handle, or another GPU.
        self._identified = False
        fails = bool(self._failed) or code not in (None, *_REFUSED)
        polled = self.unanswered(polled.error, unresponsive=fails)
        if polled.sample and code == pynvml.NVML_ERROR_RESET_REQUIRED:
            polled.sample.recovery_action = "reset"
        return polled

    def unanswered(self, error: str, unresponsive: bool = True) -> GpuReading:
        """List the GPU and its instances without readings. This makes no library call."""
        if not self.uuid:
            return GpuReading(None, error=error)
        instances = [
            MigSample(id=each.id, profile=each.profile, uuid=each.uuid) for each in self._layout()
        ]
        return GpuReading(
            self._sample({UNRESPONSIVE: unresponsive}, instances, self._lost), error=error
        )

    def release(self) -> None:
        """Release every handle of the library, which is about to shut down."""
        self.handle, self._identified, self.xids_watched = None, False, False
        self._profiler.release()

    def _identify(self) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if uuid != self.uuid:
            self.release()
            self._instances, self._lost = {}, False
        self._model = _try_call(pynvml.nvmlDeviceGetName, handle) or ""
        self._serial = _try_call(pynvml.nvmlDeviceGetSerial, handle) or ""
        if pci := _try_call(pynvml.nvmlDeviceGetPciInfo, handle):
            self.bus = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self.minor = _try_call(pynvml.nvmlDeviceGetMinorNumber, handle)
        self.uuid, self.handle, self._identified, self._reads_until_slow = uuid, handle, True, 0

    def _poll(self, events: Any, had_xid: bool) -> GpuReading:
        readings = self._query(self.handle, WHOLE_GPU)
        ecc = (readings.get("ecc_corrected_volatile"), readings.get("ecc_uncorrected_volatile"))
        if self._reads_until_slow <= 0 or had_xid or ecc != self._ecc:
            self._read_slow(events)
        self._reads_until_slow -= 1
        self._ecc = ecc
        polled = GpuReading(None, dropped=self._dropped)
        if self._mig_enabled():
            instances = self._read_instances(polled.processes)
            polled.answered = bool(readings) or any(i.memory_total_mib for i in instances)
            polled.sample = self._sample(readings | self._slow, instances)
        else:
            readings |= self._query(self.handle, LOAD) | self._profile([None]).get(None, {})
            if "pcie_tx_bytes_per_second" not in readings:
                readings |= self._query(self.handle, TRAFFIC)
            polled.answered = bool(readings)
            polled.sample = self._sample(readings | self._slow, [])
            polled.sample.process_count = self._list_processes(
                [self.handle], None, polled.processes
            )
        polled.sample.unresponsive = is_unresponsive(self._failed, readings)
        if not polled.answered:
            polled.error = "every call fails"
        return polled

    def _read_slow(self, events: Any) -> None:
        """Also try again what the driver refused: MIG and ECC modes change what it supports."""
        self._reads_until_slow = _SLOW_EVERY_READS
        self._unsupported.clear()
        self._slow = self._query(self.handle, SLOW)
        support = _try_call(pynvml.nvmlGpmQueryDeviceSupport, self.handle)
        self._can_profile = bool(support and support.isSupportedDevice)
        if events is not None and not self.xids_watched:
            with suppress(pynvml.NVMLError):
                xids = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(self.handle, xids, events)
                self.xids_watched = True

    def _mig_enabled(self) -> bool:
        mode = _try_call(pynvml.nvmlDeviceGetMigMode, self.handle)
        if mode is not None and mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            self._instances = {}
            return False
        return mode is not None or bool(self._instances)

    def _read_instances(self, processes: list[GpuProcess]) -> list[MigSample]:
        handles = self._enumerate_instances()
        profiles = self._profile(list(handles))
        samples = []
        for instance in self._layout():
            own = handles.get(instance.id, [])
            readings = self._query(own[0], [MEMORY]) if own else {}
            readings |= profiles.get(instance.id, {})
            sample = mig_sample(instance.id, readings, profile=instance.profile)
            sample.uuid = instance.uuid
            if own:
                sample.process_count = self._list_processes(own, instance.id, processes)
            samples.append(sample)
        return samples

    def _enumerate_instances(self) -> dict[int, list[Any]]:
        """Return each GPU instance's handles, one for each of its compute instances."""
        found: dict[str, _Instance] = {}
        handles: dict[int, list[Any]] = {}
        try:
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self.handle)):
                try:
                    handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot)
                except pynvml.NVMLError_NotFound:
                    continue
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                found[uuid] = self._instances.get(uuid) or _describe_instance(handle, uuid)
                handles.setdefault(found[uuid].id, []).append(handle)
        except pynvml.NVMLError:
            return {}  # Half a list would look like a new layout, so the last one is kept.
        if found != self._instances:
            self._profiler.release()  # A new instance may have an old one's id.
        self._instances = found
        return handles

    def _layout(self) -> list[_Instance]:
        first = {each.id: each for each in reversed(self._instances.values())}
        return [first[id] for id in sorted(first)]

    def _list_processes(
        self, handles: list[Any], instance: int | None, into: list[GpuProcess]
    ) -> int | None:
        """Graphics contexts are left out, or a desktop's display server would hold its GPU."""
        pids: set[int] = set()
        for handle in handles:
            found = _try_call(compute_processes, handle)
            if found is None:
                return None
            # An MPS client has no context of its own, and its server is among those found.
            clients = _try_call(mps_clients, handle) if found else None
            pids.update(process.pid for process in (*found, *(clients or ())))
        into += (GpuProcess(pid, self.uuid, instance) for pid in sorted(pids))
        return len(pids)

    def _profile(self, devices: Sequence[int | None]) -> dict[int | None, Readings]:
        if not self._can_profile:
            return {}
        measured = _try_call(self._profiler.measure, self.handle, devices)
        self._can_profile = measured is not None
        return {device: self._believe(values) for device, values in (measured or {}).items()}

    def _query(self, handle: Any, queries: Sequence[Query]) -> Readings:
        values: dict[str, float] = {}
        for query in queries:
            if query in self._unsupported:
                continue
            try:
                values.update(zip(query.keys.split(), query.call(handle), strict=True))
            except pynvml.NVMLError as error:
                if error.value in _LOST:
                    raise _Lost(error.value) from None
                if error.value in _ABSENT:
                    self._unsupported.add(query)
                elif error.value not in _REFUSED:
                    self._failed.update(query.keys.split())
        return self._believe(values)

    def _believe(self, values: dict[str, float]) -> Readings:
        readings: Readings = {}
        for key, value in values.items():
            BY_KEY[key].store(value, readings, self._dropped)
        return readings

    def _sample(
        self, readings: Readings, instances: list[MigSample], lost: bool = False
    ) -> GpuSample:
        return gpu_sample(
            self.uuid,
            readings,
            index=self.index,
            model=self._model,
            serial=self._serial,
            instances=instances,
            lost=lost,
        )


def _try_call(function: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _LOST:
            raise _Lost(error.value) from None
        return None


def _describe_instance(handle: Any, uuid: str) -> _Instance:
    profile = _PROFILE.search(pynvml.nvmlDeviceGetName(handle))
    return _Instance(pynvml.nvmlDeviceGetGpuInstanceId(handle), uuid, profile[1] if profile else "")
