"""The requests that wait for GPUs: pods, their DRA claims, and the jobs in Kueue's queue."""

import asyncio
import heapq
from collections.abc import Iterator
from itertools import starmap

from msgspec.structs import replace

from gpuwarden_agent.kubernetes.owners import OwnerCache, OwnerUnavailable
from gpuwarden_agent.kubernetes.pods import GpuUse
from gpuwarden_agent.kubernetes.view import ClusterView
from gpuwarden_common.clock import now_ms
from gpuwarden_common.kubernetes.pods import (
    GPU_DEVICE_CLASS,
    Json,
    controller_of,
    owner_chain,
    top_workload,
)
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_schemas import Demand, PendingRequest, encode

_WAITING_MAX = 2000
_DEMAND_BYTES_MAX = MESSAGE_BYTES_MAX * 9 // 10
_REQUEST_BYTES_MAX = 64_000

_Found = tuple[PendingRequest, set[str]]
"""A request with its top owner, and the UIDs of all its owners."""


async def read_demand(cluster: str, view: ClusterView, owners: OwnerCache) -> Demand:
    """Return the oldest requests that fit one message. Pods go before Kueue's queue."""
    by_age = sorted(view.waiting.values(), key=lambda gpu: (gpu.waiting_since_ms, gpu.holder.uid))
    claimed: set[tuple[str, str]] = set()
    asked = [(gpu, *each) for gpu in by_age for each in _asked(gpu, view, claimed)]
    queue = [(job.metadata, each) for job in view.queued.items.values() for each in job.requests]
    total = len(asked) + len(queue)

    async def with_owner(metadata: Json, request: PendingRequest) -> _Found | None:
        try:
            chain = await owner_chain(metadata, owners.read)
        except OwnerUnavailable:
            view.demand_changed = True
            return None
        workload = chain[-1].workload if chain else request.workload
        return replace(request, workload=workload), {link.workload.uid for link in chain}

    pods = [(gpu.metadata, _request(gpu, name, n)) for gpu, name, n in asked[:_WAITING_MAX] if n]
    found = [each for each in await asyncio.gather(*starmap(with_owner, pods)) if each]
    # The two watches may disagree for a moment, and the job's pods are the later news.
    started = {uid for request, uids in found for uid in (request.holder.uid, *uids)}
    unstarted = [(m, r) for m, r in queue if not ((c := controller_of(m)) and c.uid in started)]
    total -= len(queue) - len(unstarted)
    oldest = heapq.nsmallest(_WAITING_MAX, unstarted, key=lambda each: each[1].since_ms)
    found += filter(None, await asyncio.gather(*starmap(with_owner, oldest)))
    room, kept = _DEMAND_BYTES_MAX, []
    for request, _ in found:
        if (size := len(encode(request)) + 1) <= min(room, _REQUEST_BYTES_MAX):
            room -= size
            kept.append(request)
    return Demand(
        cluster=cluster,
        at_ms=now_ms(),
        requests=tuple(request for request in kept if not request.waits_for),
        other_requests=tuple(request for request in kept if request.waits_for),
        omitted=total - len(kept),
    )


def _asked(
    gpu: GpuUse, view: ClusterView, claimed: set[tuple[str, str]]
) -> Iterator[tuple[str, int | None]]:
    """Yield each resource and count, or None if unknown. A shared claim is its oldest pod's."""
    yield from sorted(gpu.requests.items())
    keys = {(gpu.holder.namespace, name) for name in gpu.claims} - claimed
    claimed |= keys
    counts = [claim.gpus for key in keys if (claim := view.claims.items.get(key))]
    if counts:
        yield GPU_DEVICE_CLASS, None if None in counts else sum(filter(None, counts))


def _request(gpu: GpuUse, resource: str, count: int) -> PendingRequest:
    return PendingRequest(
        holder=gpu.holder,
        workload=top_workload(gpu.metadata, []),
        since_ms=gpu.waiting_since_ms or 0,
        resource=resource,
        count=count,
        node_terms=gpu.node_terms,
        tolerations=gpu.tolerations,
        needs_nvlink=gpu.needs_nvlink,
        priority=gpu.priority,
        waits_for="claim" if resource == GPU_DEVICE_CLASS else "",
    )
