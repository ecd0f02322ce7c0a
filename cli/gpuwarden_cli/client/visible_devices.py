"""Which of a node's devices belong to the job that this process runs in."""

from collections.abc import Mapping, Sequence
from typing import Final

from gpuwarden_schemas import DeviceState

VARIABLES: Final = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "SLURM_STEP_GPUS",
    "SLURM_JOB_GPUS",
)
_CUDA: Final = VARIABLES[0]
_UUID_PREFIXES: Final = ("GPU-", "MIG-")


def deciding_variable(environ: Mapping[str, str]) -> str | None:
    return next((name for name in VARIABLES if name in environ), None)


def listed_uuids(environ: Mapping[str, str]) -> list[str]:
    """Return the UUIDs in any of the variables. They find the node when its name is hidden."""
    words = (word for name in VARIABLES for word in _words(environ.get(name, "")))
    return [word for word in words if word.startswith(_UUID_PREFIXES)]


def visible(devices: Sequence[DeviceState], environ: Mapping[str, str]) -> list[DeviceState]:
    """Narrow a node's devices, or a pod's, by the first variable that is set."""
    name = deciding_variable(environ)
    if name is None:
        return list(devices)
    if name != _CUDA:
        return _granted(devices, environ, name)
    # Images set NVIDIA_VISIBLE_DEVICES=all, which hides nothing that Slurm's cgroup does.
    grants = (_granted(devices, environ, outer) for outer in VARIABLES[1:] if outer in environ)
    granted = min(filter(None, grants), key=len, default=list(devices))
    return _cuda(devices, granted, _words(environ[_CUDA]))


def _granted(
    devices: Sequence[DeviceState], environ: Mapping[str, str], name: str
) -> list[DeviceState]:
    """Return what a container or a Slurm job was given. These variables count node-wide."""
    words = _words(environ[name])
    # A path means that the list is in mounted files; the pod's own devices are then all there is.
    if words == ["all"] or environ[name].startswith("/"):
        return list(devices)
    listed = [device for word in words for device in _named(devices, word)]
    if name.startswith("SLURM"):
        # Slurm may number GPUs differently from NVML. The agent knows which the job really holds.
        job = environ.get("SLURM_JOB_ID")
        held = [d for d in devices if any(h.holder.name == job for h in d.holdings)]
        if held and not (listed and all(device in held for device in listed)):
            return held
    return listed


def _cuda(
    devices: Sequence[DeviceState], granted: list[DeviceState], words: list[str]
) -> list[DeviceState]:
    """In a container or a device cgroup, CUDA numbers the granted devices from 0."""
    granted = sorted(granted, key=lambda device: (device.index or 0, device.instance or 0))
    gpus = list(dict.fromkeys(device.uuid for device in granted))
    numbers = {int(word) for word in words if word.isdecimal()}
    # Without a cgroup Slurm writes node-wide numbers, which show by being too high to be positions.
    node_wide = max(numbers, default=0) >= len(gpus) and numbers <= {d.index for d in granted}
    found: list[DeviceState] = []
    for word in words:
        if word.isdecimal() and not node_wide:
            named = [device for device in granted if gpus.index(device.uuid) == int(word)]
        else:
            named = _named(devices, word)
        if not named:
            break  # As in CUDA, an invalid entry ends the list.
        found += named
    return found


def _named(devices: Sequence[DeviceState], word: str) -> list[DeviceState]:
    """Return the devices of an index, `INDEX:MIG_POSITION`, or a UUID or its unique start."""
    if word.startswith("MIG-GPU-"):
        uuid, _, ids = word.removeprefix("MIG-").partition("/")
        return [d for d in devices if d.uuid == uuid and str(d.instance) == ids.partition("/")[0]]
    if word.startswith(_UUID_PREFIXES):
        found = [d for d in devices if d.uuid.startswith(word) or d.instance_uuid.startswith(word)]
        return found if len({device.uuid for device in found}) == 1 else []
    index, _, position = word.partition(":")
    found = [device for device in devices if str(device.index) == index]
    return found[int(position) : int(position) + 1] if position.isdecimal() else found


def _words(value: str) -> list[str]:
    return [word.strip() for word in value.split(",") if word.strip()]
