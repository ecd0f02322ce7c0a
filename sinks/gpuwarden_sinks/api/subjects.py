"""Finds the devices that a person means by a name."""

from typing import Final

from gpuwarden_common.text import workload_label
from gpuwarden_schemas import DeviceState, Holding, NodeState
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.yielding import cooperatively

Located = tuple[NodeState, DeviceState]

_UUID_PREFIXES: Final = ("GPU-", "MIG-")


async def devices_named(fleet: Fleet, subject: str, *, by_holder: bool) -> list[Located]:
    """Return the devices of a node, `NODE:INDEX` or the start of a UUID.

    With `by_holder`, also those of a pod, job or workload, with or without its namespace.
    """
    found: list[Located] = []
    async for node in cooperatively(fleet.nodes.values()):
        indexes = _indexes_on(node, subject)
        found += [
            (node, device)
            for device in node.devices
            if indexes in ("all", str(device.index))
            or _has_uuid(device, subject)
            or (by_holder and any(_is_called(holding, subject) for holding in device.holdings))
        ]
    return found


def _indexes_on(node: NodeState, subject: str) -> str | None:
    """Return `all`, one index, or None if the subject names another node."""
    names = (node.node, node.key, node.node.partition(".")[0])
    if subject in names:
        return "all"
    name, _, index = subject.rpartition(":")
    return index if name in names and index.isdecimal() else None


def _has_uuid(device: DeviceState, subject: str) -> bool:
    if subject.startswith(_UUID_PREFIXES) and subject not in _UUID_PREFIXES:
        return device.uuid.startswith(subject) or device.instance_uuid.startswith(subject)
    return subject == device.uuid


def _is_called(holding: Holding, subject: str) -> bool:
    holder, workload = holding.holder, holding.workload
    if subject in (holder.name, workload.name, holder.job_name):
        return True
    if holder.kind == "job" and subject == holder.uid:
        return True
    return ("/" in subject or " " in subject) and subject in (
        f"{holder.namespace}/{holder.name}",
        f"{workload.namespace}/{workload.name}",
        workload.key,
        workload_label(workload),
    )
