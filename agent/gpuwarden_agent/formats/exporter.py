"""dcgm-exporter's series, from its own page or from Prometheus, into samples."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Final, NamedTuple

from gpuwarden_agent.formats.exporter_labels import SeriesLabels, identify_text
from gpuwarden_agent.formats.fields import Dropped, Field, Readings, in_usual_units
from gpuwarden_agent.formats.metric_names import (
    XID_COUNTS,
    field_named,
    is_dcgm,
    is_dcgm_field,
    with_slowdowns,
)
from gpuwarden_agent.formats.samples import DEVICE_KEYS, gpu_sample, mig_sample
from gpuwarden_agent.formats.xid_counts import XidCounts
from gpuwarden_common.duplicates import tell_apart
from gpuwarden_common.limits import GPUS_PER_NODE_MAX, HOLDERS_PER_DEVICE_MAX
from gpuwarden_schemas import GpuSample, Holder

UNUSED_BELOW_MIB: Final = 100
ROUNDS_WITH_FREE_MIN: Final = 10
"""An exporter may list only allocated GPUs. After so many pages with free ones, it lists all."""
LOST: Final = "lost"
"""A key among merged readings that marks the GPU as lost."""

_EVENT_LABEL: Final = re.compile(r'(?:^|,)\s*(?:xid|clock_event)="(\w+)"')


class Point(NamedTuple):
    """One line of a page. `field` is None for a DCGM field that gpuwarden has no use for."""

    name: str
    series: SeriesLabels
    field: Field | None
    value: float
    timestamp: float | None


class LineParser:
    """Reads lines one at a time, so that a bad line does not lose the others.

    Parsing labels is nearly all of the work, and they repeat on every line about a device.
    """

    def __init__(self, label_sets_max: int = 512) -> None:
        self._identify = lru_cache(label_sets_max)(identify_text)

    def parse(self, line: str) -> Point | None:
        """Return None for a line about no GPU, and raise ValueError for a broken one."""
        if not is_dcgm(line):
            return None
        name, brace, rest = line.partition("{")
        if not brace and " " in name.strip():
            return None  # With no labels, it is about no GPU.
        labels, brace, tail = rest.rpartition("}")
        words = tail.split()
        if not brace or not 1 <= len(words) <= 2:
            raise ValueError("it is not a metric, labels and a value")
        try:
            value, timestamp = float(words[0]), float(words[1]) if len(words) > 1 else None
        except ValueError:
            raise ValueError("its value is not a number") from None
        series = self._identify(labels)
        if series is None:
            return None
        name = name.rstrip()
        if is_dcgm_field(name):
            return Point(name, series, field_named(name), value, timestamp)
        event = _EVENT_LABEL.search(labels)
        field = field_named(name, event[1] if event else "")
        return Point(f"{name} {field.key}", series, field, value, timestamp) if field else None


@dataclass(slots=True)
class _Device:
    series: SeriesLabels
    readings: Readings = field(default_factory=dict)
    holders: dict[tuple[str, str, str], Holder] = field(default_factory=dict)


class Scrape:
    """One node's series at one moment. `nodes` has the names that they give it."""

    def __init__(self, dropped: Dropped) -> None:
        self._dropped = dropped
        self.nodes: set[str] = set()
        self._gpus: dict[tuple[str, int | None], dict[int | None, _Device]] = {}
        self._scrapers: set[str] = set()

    def add(self, series: SeriesLabels, field: Field | None, value: float) -> None:
        """Take in one value as the exporter gave it."""
        if (device := self._device(series)) and field:
            owner = device if field.key in DEVICE_KEYS else self._gpus[self._key(series)][None]
            field.store(value, owner.readings, self._dropped)

    def merge(self, series: SeriesLabels, readings: Readings) -> None:
        """Take in values that `Field.store` has passed. The scrape may keep `readings`."""
        device = self._device(series)
        if device and series.instance is None and not device.readings:
            device.readings = readings
        elif device:
            whole_gpu = self._gpus[self._key(series)][None]
            for key, value in readings.items():
                kept = (device if key in DEVICE_KEYS else whole_gpu).readings
                kept[key] = max(value, kept.get(key, value))

    def readings_of(self, series: SeriesLabels) -> Readings | None:
        """Return what a device has so far, or None if it has not appeared."""
        device = self._gpus.get(self._key(series), {}).get(series.instance)
        return device.readings if device else None

    def _key(self, series: SeriesLabels) -> tuple[str, int | None]:
        """Series with one UUID are one GPU, unless they give it different indexes."""
        first = self._gpus.get((series.uuid, None))
        same = first is None or first[None].series.index in (None, series.index)
        return series.uuid, None if same else series.index

    def _device(self, series: SeriesLabels) -> _Device | None:
        key = self._key(series)
        devices = self._gpus.get(key)
        if series.node and (devices is None or not series.node_may_change):
            self.nodes.add(series.node)
        if devices is None:
            if len(self._gpus) == GPUS_PER_NODE_MAX:
                self._dropped["gpus"] += 1
                return None
            devices = self._gpus[key] = {None: _Device(series)}
        device = devices.get(series.instance)
        if device is None:
            device = devices[series.instance] = _Device(series)
        if holder := series.holder:
            name = (holder.kind, holder.namespace, holder.name)
            if holder.uid or name not in device.holders:
                device.holders[name] = holder
            if series.scraper:
                self._scrapers.add(series.scraper)
        return device

    @property
    def names_holders(self) -> bool:
        """Whether any series names a holder, which proves that the mapping works."""
        return any(self._named(device) for gpu in self._gpus.values() for device in gpu.values())

    @property
    def minors(self) -> dict[str, int]:
        """Each GPU's number in /dev/nvidiaN."""
        minors = {uuid: gpu[None].series.minor for (uuid, _), gpu in self._gpus.items()}
        return {uuid: minor for uuid, minor in minors.items() if minor is not None}

    @property
    def buses(self) -> dict[str, str]:
        """Each GPU's PCI address."""
        listed = (gpu[None].series for gpu in self._gpus.values())
        return {series.uuid: series.bus for series in listed if series.bus}

    def gpus(self, xid_counts: XidCounts | None = None, at_ms: int = 0) -> list[GpuSample]:
        """Return the GPUs in order. The exporter may leave some out, so none can count as lost."""
        mapped = self.names_holders
        pairs = [(self._gpu(each, mapped), each[None].readings) for each in self._gpus.values()]
        pairs.sort(key=lambda pair: (pair[0].index is None, pair[0].index, pair[0].uuid))
        gpus = [gpu for gpu, _ in pairs]
        tell_apart(gpus)
        _mark_unresponsive(gpus)
        if xid_counts:
            for gpu, readings in pairs:
                counts = {key: readings[key] for key in readings if key.startswith(XID_COUNTS)}
                xid_counts.apply(gpu, counts, at_ms)
        return gpus

    def _gpu(self, devices: dict[int | None, _Device], mapped: bool) -> GpuSample:
        whole_gpu = devices[None]
        instances = [
            mig_sample(
                id,
                devices[id].readings,
                profile=devices[id].series.profile,
                holders=self._holders(devices[id], mapped),
            )
            for id in sorted(id for id in devices if id is not None)
        ]
        return gpu_sample(
            whole_gpu.series.uuid,
            with_slowdowns(whole_gpu.readings),
            index=whole_gpu.series.index,
            model=whole_gpu.series.model,
            serial=whole_gpu.series.serial,
            holders=None if instances else self._holders(whole_gpu, mapped),
            instances=instances,
            lost=LOST in whole_gpu.readings,
        )

    def _named(self, device: _Device) -> tuple[Holder, ...]:
        if not device.holders:
            return ()
        holders = (holder for _, holder in sorted(device.holders.items()))
        return tuple(holder for holder in holders if holder.name not in self._scrapers)

    def _holders(self, device: _Device, mapped: bool) -> tuple[Holder, ...] | None:
        if mapped:
            return self._named(device)[:HOLDERS_PER_DEVICE_MAX]
        # A failed call to the kubelet drops all labels silently. Only empty memory shows "none".
        used = in_usual_units(device.readings).get("memory_used_mib")
        return () if used is not None and used < UNUSED_BELOW_MIB else None


def _mark_unresponsive(gpus: list[GpuSample]) -> None:
    """The exporter leaves out a reading that fails. A hung GPU may still give 0 for utilization."""
    with_sensors = {gpu.model for gpu in gpus if gpu.temperature_celsius and gpu.power_watts}
    for gpu in gpus:
        if gpu.gpu_util_percent == 0 and gpu.model in with_sensors:
            gpu.unresponsive |= not (gpu.temperature_celsius or gpu.power_watts or gpu.engine_ratio)


def read_page(text: str, parser: LineParser, dropped: Dropped) -> Scrape:
    """Return one exporter's /metrics page. Broken lines are counted in `dropped` as `lines`."""
    scrape = Scrape(dropped)
    for line in text.split("\n"):
        try:
            point = parser.parse(line)
        except ValueError:
            dropped["lines"] += 1
            continue
        if point:
            scrape.add(point.series, point.field, point.value)
    return scrape
