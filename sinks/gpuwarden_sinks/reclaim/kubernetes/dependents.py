"""What a stop changes besides the owner: a CronJob's Jobs, and Kueue's Workloads.

Kueue resumes an admitted job that someone suspends. It stops the job itself, and keeps it stopped,
when the job's Workload is deactivated.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuwarden_common.kubernetes import kueue
from gpuwarden_common.kubernetes.api import JOBS, KubernetesApi, is_valid_name
from gpuwarden_common.kubernetes.errors import KubernetesError
from gpuwarden_common.kubernetes.managed_fields import Path, value_at, we_manage
from gpuwarden_common.kubernetes.pods import Json, controller_of, owner_chain
from gpuwarden_sinks.reclaim.kubernetes.annotations import Undo, change


class Dependent(NamedTuple):
    """It is stopped while the field at `path` has the value `stopped`."""

    resource: Any
    body: Json
    path: Path = ("spec", "suspend")
    stopped: bool = True

    @property
    def is_kueues(self) -> bool:
        return self.path == kueue.ACTIVE

    @property
    def controller_uid(self) -> str:
        controller = controller_of(self.body["metadata"])
        return controller.uid if controller else ""

    @property
    def is_stopped(self) -> bool:
        return value_at(self.body, self.path) is self.stopped

    @property
    def is_held(self) -> bool:
        """Whether gpuwarden stopped it, and nobody has changed that since."""
        return self.is_stopped and we_manage(self.body, self.path)

    async def stop(self, api: KubernetesApi, *, dry_run: bool = False) -> None:
        stopping = change({}, self.path, self.stopped)
        await api.patch(self.resource, self.body, stopping, dry_run=dry_run)

    async def restore(self, api: KubernetesApi) -> None:
        await api.patch(self.resource, self.body, change({}, self.path, not self.stopped))


def uids_by_name(dependents: Iterable[Dependent]) -> dict[str, str]:
    return {each.body["metadata"]["name"]: each.body["metadata"]["uid"] for each in dependents}


async def kueue_workloads(api: KubernetesApi, owners: list[Json]) -> list[Dependent]:
    """Return the unfinished Workloads of these owners, which share a namespace."""
    if (resource := await _kueue_resource(api)) is None:
        return []
    metadatas = [owner["metadata"] for owner in owners]
    try:
        listed = [body async for body in api.list(resource, metadatas[0]["namespace"])]
    except KubernetesError as error:
        queued = any(kueue.QUEUE_LABEL in (each.get("labels") or ()) for each in metadatas)
        if error.status == 403 and not queued:
            return []
        raise
    uids = {each["uid"] for each in metadatas}
    unfinished = (body for body in listed if not kueue.has_condition(body, "Finished"))
    found = (Dependent(resource, body, kueue.ACTIVE, stopped=False) for body in unfinished)
    return [each for each in found if each.controller_uid in uids]


async def recorded(api: KubernetesApi, namespace: str, undo: Undo) -> list[Dependent]:
    """Return the dependents in an undo record that still exist, and really are its owner's."""
    found = [Dependent(JOBS, job) for job in await _read(api, JOBS, namespace, undo.jobs, undo.uid)]
    if undo.kueue_workloads and (resource := await _kueue_resource(api)):
        bodies = await _read(api, resource, namespace, undo.kueue_workloads, undo.uid)
        found += (Dependent(resource, body, kueue.ACTIVE, stopped=False) for body in bodies)
    return found


async def _read(
    api: KubernetesApi, resource: Any, namespace: str, uids: dict[str, str], owner_uid: str
) -> list[Json]:
    bodies = []
    for name, uid in uids.items():
        body = await api.get(resource, namespace, name) if is_valid_name(name) else None
        if body and body["metadata"]["uid"] == uid:
            chain = await owner_chain(body["metadata"], api.read_owner)
            if any(link.workload.uid == owner_uid for link in chain):
                bodies.append(body)
    return bodies


async def _kueue_resource(api: KubernetesApi) -> Any:
    for api_version in kueue.API_VERSIONS:
        if resource := await api.discover(api_version, "Workload"):
            return resource
    return None
