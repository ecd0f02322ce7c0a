"""Clears latched faults, and says which ones cannot be cleared."""

from gpuwarden_common.errors import UserError
from gpuwarden_common.health_causes import NVLINK_DOWN, PCIE_NARROW
from gpuwarden_schemas import Acknowledgement, NodeState
from gpuwarden_sinks.api.models import AckRequest, AckResult
from gpuwarden_sinks.api.subjects import devices_named
from gpuwarden_sinks.api.summary import unhealthy_gpus
from gpuwarden_sinks.server.caller import acting_user
from gpuwarden_sinks.server.service import ServerContext


async def acknowledge(context: ServerContext, request: AckRequest) -> AckResult:
    if not context.fleet.caught_up:
        raise UserError("The server is still catching up, and may not know of a fault. Try again.")
    result, by = AckResult([], []), acting_user(request.by)
    node, uuids = await _named_gpus(context, request.subject)
    beyond_repair = {device.uuid for device in node.devices if device.row_remap_failed}
    with_link_fault = {
        d.uuid for d in node.devices if {PCIE_NARROW, NVLINK_DOWN} & {*d.health_codes}
    }
    for gpu in unhealthy_gpus(node):
        if gpu.uuid not in uuids or (gpu.health != "CRIT" and gpu.uuid not in with_link_fault):
            continue
        if gpu.uuid in beyond_repair:
            result.refused.append(gpu)
            continue
        await context.acknowledge(
            Acknowledgement(
                cluster=gpu.cluster,
                node=gpu.node,
                at_ms=context.fleet.now_ms(),
                uuid=gpu.uuid,
                by=by,
            )
        )
        result.sent.append(gpu)
    for listener in context.on_acknowledged:
        await listener(node, by)
    return result


async def _named_gpus(context: ServerContext, subject: str) -> tuple[NodeState, set[str]]:
    named = await devices_named(context.fleet, subject, by_holder=False)
    if not named:
        raise UserError(
            f"No node or GPU is called {subject[:100]}. "
            "Give a node, NODE:INDEX or a UUID, as `gpuwarden status` shows them."
        )
    node, uuids = named[0][0], {device.uuid for _, device in named}
    several_nodes = any(other is not node for other, _ in named)
    if several_nodes or (len(uuids) > 1 and all(uuid.startswith(subject) for uuid in uuids)):
        raise UserError(
            f"{subject[:100]} could mean several nodes or GPUs. "
            "Write CLUSTER/NODE, CLUSTER/NODE:INDEX or the whole UUID."
        )
    return node, uuids
