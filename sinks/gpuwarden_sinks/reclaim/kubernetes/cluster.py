"""A real cluster. Every write is conditional on the UID and resourceVersion that were read."""

import secrets
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

import msgspec
from lightkube import AsyncClient

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes import kueue
from gpuwarden_common.kubernetes.api import EVENTS, PODS, KubernetesApi, json_resource
from gpuwarden_common.kubernetes.errors import Conflict, KubernetesError
from gpuwarden_common.kubernetes.events import event_body
from gpuwarden_common.kubernetes.managed_fields import value_at, we_manage
from gpuwarden_common.kubernetes.pods import Json, controller_of
from gpuwarden_common.kubernetes.settings import FIELD_MANAGER
from gpuwarden_common.text import counted, moment, workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.cluster import Preflight, Restart
from gpuwarden_sinks.reclaim.judgement import REPLACED, Judgement
from gpuwarden_sinks.reclaim.kubernetes import annotations
from gpuwarden_sinks.reclaim.kubernetes.annotations import SNOOZE, UNDO, WARNING, Undo
from gpuwarden_sinks.reclaim.kubernetes.dependents import Dependent, recorded, uids_by_name
from gpuwarden_sinks.reclaim.kubernetes.preflight import Seen, run_preflight
from gpuwarden_sinks.reclaim.models import Reclaim, Veto
from gpuwarden_sinks.reclaim.owners import OwnerKinds, cannot_stop, is_bare_pod
from gpuwarden_sinks.reclaim.settings import OwnerKind, ReclaimSettings
from gpuwarden_sinks.reclaim.store import ReclaimRecord

_PODS_WARNED_MAX = 16
_ANNOUNCED = "ReclaimAnnounced"
_ROLLED_BACK = "gpuwarden.io/reclaim-rolled-back"


class KubernetesCluster:
    """See `Cluster` for what each call promises."""

    def __init__(
        self,
        client: AsyncClient,
        settings: ReclaimSettings,
        now_ms: Callable[[], int],
        before_change: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._api = KubernetesApi(client, before_change)
        self._owners = OwnerKinds(settings.owners)
        self._now_ms = now_ms

    async def preflight(self, judgement: Judgement, leaving: Collection[str]) -> Preflight:
        workload = judgement.workload
        if (owner := await self._read(workload)) is None:
            return Preflight(workload, [Veto("changing", "It no longer exists.")])
        if owner["metadata"]["uid"] != workload.uid:
            return Preflight(workload, [REPLACED])
        kind = self._kind(workload)
        return await run_preflight(self._api, judgement, kind, owner, leaving, self._now_ms())

    async def warn(self, preflight: Preflight, record: ReclaimRecord) -> None:
        text = record.warning
        await self._dry_run(preflight)
        await self._api.create(
            EVENTS, self._event(preflight.workload, _ANNOUNCED, text), dry_run=True
        )
        await self._patch(
            preflight.workload, preflight.seen.owner, annotations.change({WARNING: text})
        )
        await self.record_event(preflight.workload, _ANNOUNCED, text)
        with suppress(KubernetesError):
            for pod in preflight.seen.gpu_pods[:_PODS_WARNED_MAX]:
                if pod.uid != preflight.workload.uid:
                    await self.record_event(pod, _ANNOUNCED, text)

    async def remove_warning(self, workload: Workload, text: str) -> None:
        owner = await self._read(workload)
        if owner and annotations.annotations(owner).get(WARNING) == text:
            await self._patch(workload, owner, annotations.change({WARNING: None}))

    async def stop(self, preflight: Preflight, reclaim_id: str) -> None:
        if (kind := self._kind(preflight.workload)) is None:
            await self._api.evict(preflight.seen.owner)
            return
        # An owner's new status may mean a new pod or Job, so that calls for a new preflight.
        stopping = self._stopping(kind, preflight, reclaim_id)
        await self._api.patch_exactly(
            self._resource(preflight.workload), preflight.seen.owner, stopping
        )
        for dependent in preflight.seen.dependents:
            try:
                await dependent.stop(self._api)
            except Conflict as error:
                # The owner has been changed, so this must not be taken for "nothing was written".
                raise KubernetesError(str(error), error.status) from None

    async def was_stopped(self, reclaim: Reclaim) -> bool:
        workload = reclaim.workload
        owner = await self._read(workload)
        gone = owner is None or owner["metadata"]["uid"] != workload.uid
        if owner is None or gone or owner["metadata"].get("deletionTimestamp"):
            return is_bare_pod(workload)
        undo = annotations.read_undo(owner)
        if undo is None or undo.id != reclaim.id:
            # Any write changes the resourceVersion, so a stop that is still in flight fails.
            if WARNING in annotations.annotations(owner):
                await self._patch(workload, owner, annotations.change({WARNING: None}))
            return False
        dependents = await self._dependents(workload, undo)
        running = [each for each in dependents if not each.is_stopped]
        if not running and (dependents or not undo.leaves_owner_to_kueue):
            return True
        # Only half done. The evidence for the rest is old by now, so roll back.
        for each in running:
            if each.is_kueues:  # A deactivation that is still in flight must fail too.
                mark = annotations.change({_ROLLED_BACK: reclaim.id})
                await self._api.patch(each.resource, each.body, mark)
        await self._restore(workload, owner, undo, {})
        return False

    async def find_restart(self, reclaim: Reclaim) -> Restart | None:
        workload, times = reclaim.workload, (reclaim.reclaimed_at_ms or 0, self._now_ms())
        if (owner := await self._read(workload)) is None:
            return None
        if (kind := self._kind(workload)) is None:
            again = owner["metadata"]["uid"] != workload.uid
            return annotations.restart_of(owner, ("spec", "containers"), *times) if again else None
        if annotations.was_undone(owner):
            return Restart("undone", FIELD_MANAGER)
        undo = None
        with suppress(UserError):  # Without the record, the owner still shows a restart.
            undo = annotations.read_undo(owner)
        dependents = await self._dependents(workload, undo)
        by_kueue = undo and undo.leaves_owner_to_kueue and dependents
        if not (by_kueue or annotations.is_stopped(kind, owner)):
            return annotations.restart_of(owner, annotations.path_of(kind), *times)
        for each in dependents:
            if not each.is_stopped:
                return annotations.restart_of(each.body, each.path, *times)
        return None

    async def undo(self, workload: Workload, snooze_until_ms: int) -> str:
        label = workload_label(workload)
        if (kind := self._kind(workload)) is None:
            raise UserError(f"An evicted pod cannot be restored. Create {label} again.")
        owner = await self._require(workload)
        if (undo := annotations.read_undo(owner)) is None:
            raise UserError(f"{label} has no undo record: it is not reclaimed, or was recreated.")
        # Whoever may edit the record must not thereby choose what gpuwarden writes to.
        if undo.path != annotations.path_of(kind) and not undo.leaves_owner_to_kueue:
            raise UserError(f"The undo record of {label} names another field. Restore it by hand.")
        field = kind.field or kind.annotation
        restored = []
        if _is_still_ours(owner, undo):
            restored.append(f"{field} is {_shown(undo.before)} again")
        # A controller that resumes a CronJob knows nothing of its Jobs.
        held = await self._held(workload, undo)
        if jobs := sum(not each.is_kueues for each in held):
            restored.append(f"{counted(jobs, 'Job')} resumed")
        if queued := len(held) - jobs:
            restored.append(f"{counted(queued, 'Workload')} back in Kueue's queue")
        if not restored and undo.leaves_owner_to_kueue:
            raise UserError(
                f"Nothing was restored: the Kueue Workload of {label} has been changed or deleted "
                "since the reclaim. Check its spec.active."
            )
        if not restored:
            by = annotations.restart_of(owner, undo.path, undo.at_ms).by
            raise UserError(
                f"Nothing was restored: {by} has changed {field} of {label} since the reclaim, "
                f"before which it was {_shown(undo.before)}. Set it by hand."
            )
        outlasted = annotations.snoozed_until(owner, snooze_until_ms) is not None
        snooze = {} if outlasted else {SNOOZE: moment(snooze_until_ms)}
        await self._restore(workload, owner, undo, snooze)
        return ", with ".join(restored)

    async def snooze(self, workload: Workload, until_ms: int | None) -> None:
        owner, kind = await self._require(workload), self._kind(workload)
        if controller := controller_of(owner["metadata"]):
            raise UserError(
                f"{workload_label(workload)} belongs to {controller.key}. Name that instead."
            )
        wanted = {SNOOZE: None if until_ms is None else moment(until_ms)}
        if until_ms is None and kind and not annotations.is_stopped(kind, owner):
            if await self._undo_is_needed(workload, owner):
                raise UserError(
                    f"{workload_label(workload)} has Jobs that are still suspended. Delete them, "
                    f"or first run: gpuwarden reclaim undo {workload.key}"
                )
            wanted[UNDO] = None
        await self._patch(workload, owner, annotations.change(wanted))

    async def record_event(self, workload: Workload, reason: str, text: str) -> None:
        await self._api.create(EVENTS, self._event(workload, reason, text))

    def _event(self, workload: Workload, reason: str, text: str) -> Json:
        return event_body(
            f"gpuwarden-reclaim.{secrets.token_hex(8)}",
            workload,
            workload.uid,
            at_ms=self._now_ms(),
            warning=True,
            reason=reason,
            action="Reclaim",
            note=text,
            controller="reclaimer",
            instance="gpuwarden",
        )

    async def _dry_run(self, preflight: Preflight) -> None:
        """Before warning, check that the stop would be accepted, and its field not dropped."""
        workload = preflight.workload
        if (kind := self._kind(workload)) is None:
            await self._api.evict(preflight.seen.owner, dry_run=True)
            return
        stopping = self._stopping(kind, preflight, "rehearsal")
        result = await self._patch(workload, preflight.seen.owner, stopping, dry_run=True)
        for dependent in preflight.seen.dependents:
            if dependent.is_kueues:
                await dependent.stop(self._api, dry_run=True)
        if not (_is_queued(preflight.seen) or annotations.is_stopped(kind, result)):
            raise KubernetesError(
                f"This cluster's {kind.kind} ignores {kind.field or kind.annotation}. "
                "Upgrade its operator, or describe the kind in reclaim.owners.",
                422,
            )

    def _stopping(self, kind: OwnerKind, preflight: Preflight, reclaim_id: str) -> Json:
        """Return one patch with both the stop and its undo, so that neither exists alone."""
        path, now_ms = annotations.path_of(kind), self._now_ms()
        seen: Seen = preflight.seen
        before, after = value_at(seen.owner, path), annotations.stop_value(kind, now_ms)
        if _is_queued(seen):
            path, before, after = kueue.ACTIVE, True, False
        if not isinstance(before, annotations.Scalar):
            raise KubernetesError(
                f"{kind.field} is not a single value. Correct reclaim.owners.", 422
            )
        undo = Undo(
            version=annotations.UNDO_VERSION,
            id=reclaim_id,
            uid=preflight.workload.uid,
            at_ms=now_ms,
            path=path,
            before=before,
            after=after,
            jobs=uids_by_name(each for each in seen.dependents if not each.is_kueues),
            kueue_workloads=uids_by_name(each for each in seen.dependents if each.is_kueues),
        )
        record = msgspec.json.encode(undo).decode()
        field = () if undo.leaves_owner_to_kueue else (path, after)
        return annotations.change({UNDO: record, WARNING: None}, *field)

    async def _restore(
        self, workload: Workload, owner: Json, undo: Undo, also: dict[str, str]
    ) -> None:
        # The record goes last, so that an interrupted undo can be run again.
        for dependent in await self._held(workload, undo):
            await dependent.restore(self._api)
        if undo.leaves_owner_to_kueue:
            # Kueue may resume the owner at once, so only its UID is a precondition here.
            patch = annotations.change({**also, UNDO: None})
            patch["metadata"]["uid"] = undo.uid
            await self._api.merge(
                self._resource(workload), workload.namespace, workload.name, patch
            )
            return
        field = (undo.path, undo.before) if _is_still_ours(owner, undo) else ()
        await self._patch(workload, owner, annotations.change({**also, UNDO: None}, *field))

    async def _undo_is_needed(self, workload: Workload, owner: Json) -> bool:
        """Whether the record of an owner that runs again is all that can resume its Jobs."""
        try:
            undo = annotations.read_undo(owner)
        except UserError:
            return False
        return undo is not None and bool(await self._held(workload, undo))

    async def _held(self, workload: Workload, undo: Undo) -> list[Dependent]:
        return [each for each in await self._dependents(workload, undo) if each.is_held]

    async def _dependents(self, workload: Workload, undo: Undo | None) -> list[Dependent]:
        return await recorded(self._api, workload.namespace, undo) if undo else []

    def _kind(self, workload: Workload) -> OwnerKind | None:
        """Return how to stop a workload, or None for a bare pod."""
        kind = self._owners.find(workload.api_version, workload.kind)
        if kind is None and not is_bare_pod(workload):
            raise UserError(cannot_stop(workload.api_version, workload.kind))
        return kind

    def _resource(self, workload: Workload) -> Any:
        kind = self._kind(workload)
        return json_resource(kind.api_version, kind.kind, kind.plural) if kind else PODS

    async def _read(self, workload: Workload) -> Json | None:
        return await self._api.get(self._resource(workload), workload.namespace, workload.name)

    async def _require(self, workload: Workload) -> Json:
        if (owner := await self._read(workload)) is None:
            raise UserError(f"There is no {workload_label(workload)}. Check the name.")
        return owner

    async def _patch(
        self, workload: Workload, seen: Json, change: Json, *, dry_run: bool = False
    ) -> Json:
        return await self._api.patch(self._resource(workload), seen, change, dry_run=dry_run)


def _is_queued(seen: Seen) -> bool:
    """Whether the owner has a Kueue Workload of its own."""
    uid = seen.owner["metadata"]["uid"]
    return any(each.is_kueues and each.controller_uid == uid for each in seen.dependents)


def _is_still_ours(owner: Json, undo: Undo) -> bool:
    if undo.leaves_owner_to_kueue:
        return False
    return value_at(owner, undo.path) == undo.after and we_manage(owner, undo.path)


def _shown(value: annotations.Scalar) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()[:100]
