"""Devices, and what one way of naming holders says about them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuwarden_agent.sources.base import Reading
from gpuwarden_schemas import Holder, Load


class Device(NamedTuple):
    """A whole GPU, or one of its MIG instances."""

    uuid: str
    instance: int | None = None


@dataclass
class Claims:
    """A device that is neither `held` nor `doubtful` has no holder of this kind.

    `alive` has every holder that exists, placed or not. It is None if the question failed.
    """

    held: dict[Device, set[Holder]] = field(default_factory=dict)
    doubtful: set[Device] = field(default_factory=set)
    alive: set[Holder] | None = None

    def add(self, device: Device, holder: Holder) -> None:
        self.held.setdefault(device, set()).add(holder)


def loads(reading: Reading) -> Iterator[tuple[Device, Load]]:
    for gpu in reading.gpus:
        if not gpu.instances:
            yield Device(gpu.uuid), gpu
        for instance in gpu.instances:
            yield Device(gpu.uuid, instance.id), instance


def devices(reading: Reading) -> set[Device]:
    return {device for device, _ in loads(reading)}


def unavailable(reading: Reading) -> Claims:
    return Claims(doubtful=devices(reading))
