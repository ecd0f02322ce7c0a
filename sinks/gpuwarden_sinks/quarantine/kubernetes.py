"""Quarantine on Kubernetes."""

from collections.abc import Callable
from typing import Any

from gpuwarden_common.kubernetes.api import NODES, PODS, KubernetesApi, is_valid_name
from gpuwarden_common.kubernetes.managed_fields import we_manage
from gpuwarden_common.kubernetes.pods import controller_of
from gpuwarden_common.text import moment
from gpuwarden_schemas import Holder
from gpuwarden_sinks.quarantine.nodes import LiveNode

MARK = "gpuwarden.io/quarantine"
"""As an annotation it marks our cordon. As a label, any value but `true` opts the node out."""
CONDITION = "GpuwardenGPUFault"


class KubernetesNodes:
    """See `Nodes` for what each call promises."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api

    async def read(self, name: str) -> LiveNode | None:
        if not is_valid_name(name) or (body := await self._api.get(NODES, "", name)) is None:
            return None
        metadata, conditions = body["metadata"], body["status"].get("conditions") or ()
        cordoned = bool(body["spec"].get("unschedulable"))
        marked = MARK in (metadata.get("annotations") or {})
        return LiveNode(
            name=name,
            opted_out=(metadata.get("labels") or {}).get(MARK, "true") != "true",
            cordoned=cordoned,
            marked=marked,
            ours=cordoned and marked and we_manage(body, ("spec", "unschedulable")),
            uid=metadata["uid"],
            condition=next(
                (c.get("message", "") for c in conditions if c["type"] == CONDITION), ""
            ),
            body=body,
        )

    async def cordon(self, node: LiveNode, reason: str) -> None:
        mark = {"annotations": {MARK: f"cordoned for {reason}"}}
        await self._api.patch(NODES, node.body, {"metadata": mark, "spec": {"unschedulable": True}})

    async def set_condition(self, node: LiveNode, message: str, now_ms: int) -> None:
        condition = {"type": CONDITION, "status": "True", "reason": "GPUFault", "message": message}
        times = ["lastHeartbeatTime", *([] if node.condition else ["lastTransitionTime"])]
        await self._api.patch_condition(node.name, condition | dict.fromkeys(times, moment(now_ms)))

    async def evict(self, node: LiveNode, pod: Holder, confirm: Callable[[], bool]) -> bool:
        body = await self._api.get(PODS, pod.namespace, pod.name)
        if (
            not body
            or body["metadata"]["uid"] != pod.uid
            or "deletionTimestamp" in body["metadata"]
        ):
            return True
        # A DaemonSet would put its pod straight back, and a pod that has ended holds no GPU.
        controller = controller_of(body["metadata"])
        if (controller and controller.kind == "DaemonSet") or body["status"]["phase"] != "Running":
            return False
        if body["spec"].get("nodeName") != node.name or not confirm():
            return False
        await self._api.evict(body)
        return True

    async def restore(self, node: LiveNode, *, uncordon: bool) -> None:
        if node.condition:
            await self._api.patch_condition(node.name, {"type": CONDITION, "$patch": "delete"})
        if node.marked:
            change: dict[str, Any] = {"metadata": {"annotations": {MARK: None}}}
            if uncordon and node.ours:
                change["spec"] = {"unschedulable": None}
            await self._api.patch(NODES, node.body, change)
