"""Finds the devices that a person means by a name."""

from collections.abc import Iterator
from typing import Final

from gpuwarden_common.text import counted, workload_label
from gpuwarden_schemas import DeviceState, Holding, NodeState
from gpuwarden_sinks.api.models import Hit, Hits
from gpuwarden_sinks.api.yielding import cooperatively
from gpuwarden_sinks.fleet.links import node_page, workload_page
from gpuwarden_sinks.fleet.view import Fleet

Located = tuple[NodeState, DeviceState]

_HITS_MAX: Final = 50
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


async def search(fleet: Fleet, text: str) -> Hits:
    """Return what has the text in its name, whatever the case. Whole names come first."""
    text = text.strip().casefold()
    hits: dict[tuple[str, str, str], Hit] = {}
    async for node in cooperatively(fleet.nodes.values() if text else ()):
        for hit in _hits_on(node, text, whole_only=len(hits) > _HITS_MAX):
            hits.setdefault((hit.kind, hit.name, hit.page), hit)
        if len(hits) > 2 * _HITS_MAX:
            break
    kinds = ("node", "workload", "holder", "gpu")
    ranked = sorted(hits.values(), key=lambda h: (not _is_whole(h, text), kinds.index(h.kind)))
    return Hits(ranked[:_HITS_MAX], len(ranked) > _HITS_MAX)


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
    return ("/" in subject or " " in subject) and subject in (
        f"{holder.namespace}/{holder.name}",
        f"{workload.namespace}/{workload.name}",
        workload.key,
        workload_label(workload),
    )


def _is_whole(hit: Hit, text: str) -> bool:
    return text in (hit.name.casefold(), hit.name.rpartition("/")[2].casefold())


def _hits_on(node: NodeState, text: str, *, whole_only: bool) -> Iterator[Hit]:
    """`whole_only` skips partial matches, which saves time once there are enough hits."""

    def matches(*names: str) -> bool:
        if whole_only:
            return text in map(str.casefold, names)
        return text in "/".join(names).casefold()

    if node.devices and matches(node.node):
        detail = f"{counted(len(node.devices), 'device')}, {node.devices[0].model}"
        yield Hit("node", node.node, detail, node_page(node.cluster, node.node))
    for device in node.devices:
        # Any short text is somewhere in some UUID.
        if len(text) >= 6 and matches(device.uuid, device.instance_uuid):
            yield Hit("gpu", device.uuid, f"on {node.node}", node_page(node.cluster, node.node))
    for holding in {h.holder: h for device in node.devices for h in device.holdings}.values():
        holder, workload = holding.holder, holding.workload
        if matches(workload.namespace, workload.name, holding.team):
            name = f"{workload.namespace}/{workload.name}".removeprefix("/")
            detail = ", ".join(filter(None, (workload.kind, holding.team)))
            yield Hit("workload", name, detail, workload_page(node.cluster, workload))
        elif matches(holder.namespace, holder.name, holder.user, holder.job_name):
            detail = f"of {workload_label(workload)}"
            yield Hit("holder", holder.name, detail, workload_page(node.cluster, workload))
