"""Devices, and what one method of finding holders says about them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_schemas import Holder, Load


class DeviceRef(NamedTuple):
    """A whole GPU, or one of its MIG instances."""

    uuid: str
    instance: int | None = None


@dataclass
class Claims:
    """A device that is neither `held` nor `doubtful` has no holder of this kind.

    `alive` has every holder that exists, placed or not. It is None if the lookup failed.
    """

    held: dict[DeviceRef, set[Holder]] = field(default_factory=dict)
    doubtful: set[DeviceRef] = field(default_factory=set)
    alive: set[Holder] | None = None

    def add(self, device: DeviceRef, holder: Holder) -> None:
        self.held.setdefault(device, set()).add(holder)


def loads(reading: NodeReading) -> Iterator[tuple[DeviceRef, Load]]:
    for gpu in reading.gpus:
        if not gpu.instances:
            yield DeviceRef(gpu.uuid), gpu
        for instance in gpu.instances:
            yield DeviceRef(gpu.uuid, instance.id), instance


def devices(reading: NodeReading) -> set[DeviceRef]:
    return {device for device, _ in loads(reading)}


def unavailable(reading: NodeReading) -> Claims:
    return Claims(doubtful=devices(reading))
