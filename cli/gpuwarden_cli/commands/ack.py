"""`gpuwarden ack`: clear a latched fault."""

import time
from contextlib import suppress
from typing import Annotated

from typer import Argument

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server, user_name
from gpuwarden_cli.output.fleet import gpu_name
from gpuwarden_cli.output.terminal import print_json, say
from gpuwarden_common.errors import UserError
from gpuwarden_sinks.api.models import AckRequest, AckResult, Selection, UnhealthyGpu
from gpuwarden_sinks.quarantine.models import ROUTE, QuarantineStatus

_TIMEOUT_SECONDS = 20


def command(
    subject: Annotated[
        str, Argument(metavar="NODE|NODE:INDEX|UUID", help="A GPU, or all those of a node.")
    ],
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Clear a latched CRIT fault, once the GPU is reset, replaced or found to be fine.

    This also returns a quarantined node to service, once none of its GPUs is CRIT.
    """
    client = Client(load_settings(config), server)
    result = client.post("/api/v1/ack", AckResult, AckRequest(subject, by=user_name()))
    unconfirmed = _still_latched(client, result.sent)
    cleared = [gpu for gpu in result.sent if gpu not in unconfirmed]
    if as_json:
        print_json({"cleared": cleared, "unconfirmed": unconfirmed, "refused": result.refused})
    else:
        for gpu in cleared:
            say(f"Cleared {_name(gpu)}: {'; '.join(gpu.reasons)}.")
        if not (result.sent or result.refused):
            say(f"{subject} has no latched fault. WARN and HOT clear by themselves.")
        if not (result.refused or unconfirmed):
            _say_quarantine(client, subject, cleared)
    if result.refused:
        raise UserError(
            f"Cannot clear {', '.join(map(_name, result.refused))}: the row remap failure flag is "
            "set, and the GPU stays CRIT until that flag clears. Replace the GPU."
        )
    if unconfirmed:
        raise UserError(
            f"Sent, but {', '.join(map(_name, unconfirmed))} is still CRIT after "
            f"{_TIMEOUT_SECONDS} s: the fault is back, or the worker is behind. "
            "See `gpuwarden status`."
        )


def _still_latched(client: Client, sent: list[UnhealthyGpu]) -> list[UnhealthyGpu]:
    """Wait for the engine to clear the faults. The GPUs are all on one node."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while sent and time.monotonic() < deadline:
        time.sleep(0.2)
        node = client.get("/api/v1/explain", Selection, subject=f"{sent[0].cluster}/{sent[0].node}")
        latched = {each.device.uuid for each in node.devices if each.device.health == "CRIT"}
        sent = [gpu for gpu in sent if gpu.uuid in latched]
    return sent


def _say_quarantine(client: Client, subject: str, cleared: list[UnhealthyGpu]) -> None:
    name = cleared[0].node if cleared else subject.rpartition("/")[2].partition(":")[0]
    with suppress(UserError):  # An older server has no such route.
        for held in client.get(ROUTE, QuarantineStatus, limit=1).nodes:
            if held.node == name:
                returning = f"{name} leaves quarantine within about a minute, if it stays healthy."
                say(held.release_refusal or returning)


def _name(gpu: UnhealthyGpu) -> str:
    return gpu_name(gpu.node, gpu.index, gpu.uuid)
