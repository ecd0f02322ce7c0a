"""Finds the device that a kubelet's id means, in every allocator's spelling."""

import re
from typing import NamedTuple

from gpuwarden_agent.holders.claims import DeviceRef, devices
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_schemas import GpuSample

_GPU_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OLD_MIG = re.compile(r"MIG-(GPU-[^/]+)/(\d{1,9})/\d+")
_GKE = re.compile(r"nvidia(\d{1,9})(?:/gi(\d{1,9}))?(?:/vgpu\d+)?")
_DRA = re.compile(r"gpu-(\d{1,9})(?:-mig-([^-]+)-.*)?")


class Match(NamedTuple):
    """The one device that an id means, or, when not `certain`, all that it may mean."""

    devices: set[DeviceRef]
    certain: bool = False


class DeviceIds:
    def __init__(self, reading: NodeReading) -> None:
        self._all = devices(reading)
        self._gpus = {gpu.uuid: gpu for gpu in reading.gpus}
        self._by_minor = {
            minor: self._gpus[uuid] for uuid, minor in reading.minors.items() if uuid in self._gpus
        }
        self._instances = {
            DeviceRef(gpu.uuid, instance.id): instance.uuid
            for gpu in reading.gpus
            for instance in gpu.instances
        }

    def find(self, device_id: str) -> Match:
        id = device_id.partition("::")[0]
        if id in self._gpus or _GPU_UUID.fullmatch(id):
            return self._by_uuid(id, None)
        if match := _OLD_MIG.fullmatch(id):
            return self._by_uuid(match[1], int(match[2]))
        if id.startswith("MIG-"):
            return self._by_instance_uuid(id)
        if not (match := _GKE.fullmatch(id) or _DRA.fullmatch(id)):
            return Match(self._all)
        if not (gpu := self._by_minor.get(int(match[1]))):
            numbered = {gpu.uuid for gpu in self._by_minor.values()}
            return Match({device for device in self._all if device.uuid not in numbered})
        if match.re is _DRA and match[2]:
            return _by_profile(gpu, match[2])
        return _within(gpu, int(match[2]) if match[2] else None)

    def _by_uuid(self, uuid: str, instance: int | None) -> Match:
        if uuid in self._gpus:
            return _within(self._gpus[uuid], instance)
        # The GPU is lost or unlisted, unless it is here under a name that the source made up.
        return Match({device for device in self._all if not _GPU_UUID.fullmatch(device.uuid)})

    def _by_instance_uuid(self, uuid: str) -> Match:
        if found := {device for device, known in self._instances.items() if known == uuid}:
            return Match(found, certain=True)
        # An instance has one UUID for each of its compute instances, and we know one at most.
        nameless = {device for device, known in self._instances.items() if not known}
        return Match(nameless or set(self._instances) or self._all)


def _within(gpu: GpuSample, instance: int | None) -> Match:
    if not gpu.instances:
        return Match({DeviceRef(gpu.uuid)}, certain=True)
    if any(listed.id == instance for listed in gpu.instances):
        return Match({DeviceRef(gpu.uuid, instance)}, certain=True)
    return Match({DeviceRef(gpu.uuid, listed.id) for listed in gpu.instances if instance is None})


def _by_profile(gpu: GpuSample, profile: str) -> Match:
    """A DRA name gives the instance's profile and placement, and sources know only the first."""
    if not gpu.instances:
        return _within(gpu, None)
    alike = {
        DeviceRef(gpu.uuid, instance.id)
        for instance in gpu.instances
        if _letters(instance.profile) == _letters(profile)
    }
    return Match(alike, certain=len(alike) == 1) if alike else _within(gpu, None)


def _letters(profile: str) -> str:
    return re.sub(r"[^a-z0-9]", "", profile.lower())
