"""Finds teams, nodes, workloads, holders and GPUs by parts of their names."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Final, Protocol, get_args
from urllib.parse import urlencode

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted, workload_label
from gpuwarden_schemas import DeviceState, NodeState, Workload
from gpuwarden_sinks.api.findings import page_of
from gpuwarden_sinks.api.models import Hit, HitKind, Hits
from gpuwarden_sinks.fleet.links import device_page, node_page, workload_page
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.yielding import cooperatively

HISTORY_WAIT_SECONDS: Final = 5
_PARTIAL_HITS_MAX: Final = 10_000
_WORDS_MAX: Final = 10
_KINDS: Final = get_args(HitKind)


class PastWorkloads(Protocol):
    """The workloads in history. Both methods raise a UserError if it cannot be read."""

    async def search(
        self, words: Sequence[str], now_ms: int
    ) -> list[tuple[str, Workload, str]]: ...
    async def has(self, cluster: str, workload: Workload) -> bool: ...


async def search(fleet: Fleet, past: PastWorkloads, text: str, offset: int, limit: int) -> Hits:
    """Return what has every word in its names, whatever the case. Whole names come first."""
    if not (words := text.lower().split()):
        return Hits([], more=False)
    if len(words) > _WORDS_MAX:
        raise UserError(f"Search for at most {_WORDS_MAX} words.")
    hits: dict[tuple[str, str, str], Hit] = {}
    async for node in cooperatively(fleet.nodes.values()):
        for hit in _hits_on(node, words, whole_only=len(hits) > _PARTIAL_HITS_MAX):
            hits.setdefault((hit.kind, hit.name, hit.page), hit)
        if len(hits) > 2 * _PARTIAL_HITS_MAX:
            break
    try:
        ended = await asyncio.wait_for(past.search(words, fleet.now_ms()), HISTORY_WAIT_SECONDS)
    except (UserError, TimeoutError):
        ended = None
    ranked = sorted(hits.values(), key=lambda hit: (_KINDS.index(hit.kind), hit.name, hit.page))
    live_pages = {hit.page for hit in ranked}
    for cluster, workload, owner in ended or ():
        if (hit := _workload_hit(cluster, workload, owner, ended=True)).page not in live_pages:
            ranked.append(hit)
    ranked.sort(key=lambda hit: not _is_whole(hit, " ".join(words)))
    shown, omitted = page_of(ranked, limit, offset)
    return Hits(shown, omitted > 0, omitted, ended is None)


def _is_whole(hit: Hit, text: str) -> bool:
    return text in (hit.name.lower(), hit.name.rpartition("/")[2].lower())


def _hits_on(node: NodeState, words: list[str], *, whole_only: bool) -> Iterator[Hit]:
    """`whole_only` skips partial matches, which saves time once there are enough hits."""

    def matches(*names: str) -> bool:
        if whole_only:
            return " ".join(words) in map(str.lower, names)
        text = "/".join(names).lower()
        return all(word in text for word in words)

    if node.devices and matches(node.node):
        detail = f"{counted(len(node.devices), 'device')}, {node.devices[0].model}"
        yield Hit("node", node.node, detail, node_page(node.cluster, node.node))
    for device in _gpus_named(node, words):
        gpu = "A GPU" if device.index is None else f"GPU {device.index}"
        mig = "" if device.instance is None else f", MIG {device.instance},"
        detail = f"{gpu}{mig} on {node.node}, {device.model}"
        yield Hit("gpu", device.uuid, detail, device_page(node.cluster, node.node, device))
    for holding in {h.holder: h for device in node.devices for h in device.holdings}.values():
        holder, workload, team = holding.holder, holding.workload, holding.team
        # A kind narrows a search, but on its own it would match nearly everything.
        names = workload.namespace, workload.name, team, workload.kind if words[1:] else ""
        task = holder.uid if holder.kind == "job" else ""
        if matches(team):
            yield Hit("team", team, "its cost and waste", "/#/team?" + urlencode({"team": team}))
        if matches(*names):
            yield _workload_hit(node.cluster, workload, team)
        elif matches(holder.namespace, holder.name, holder.user, holder.job_name, task, *names):
            detail = f"of {workload_label(workload)}"
            yield Hit("holder", holder.name, detail, workload_page(node.cluster, workload))


def _gpus_named(node: NodeState, words: list[str]) -> list[DeviceState]:
    """Return the devices that NODE:INDEX, or a part of a UUID, names."""
    name, _, index = ":".join(words).rpartition(":")
    if name:
        is_it = name in map(str.lower, (node.node, node.key, node.node.partition(".")[0]))
        return [device for device in node.devices if is_it and str(device.index) == index]
    # A short text is somewhere in nearly every UUID, so it must be at the start.
    text = words[0]
    if len(text) >= 6:
        return [d for d in node.devices if text in f"{d.uuid}/{d.instance_uuid}".lower()]
    if len(text) < 3 or text in "gpu-":
        return []
    return [d for d in node.devices if d.uuid.lower().startswith((text, f"gpu-{text}"))]


def _workload_hit(cluster: str, workload: Workload, owner: str, *, ended: bool = False) -> Hit:
    name = f"{workload.namespace}/{workload.name}".removeprefix("/")
    detail = ", ".join(filter(None, (workload.kind, owner)))
    return Hit("workload", name, detail, workload_page(cluster, workload), ended)
