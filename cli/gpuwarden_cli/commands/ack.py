"""`gpuwarden ack`: clear a latched fault."""

import getpass
import time
from contextlib import suppress
from typing import Annotated

from typer import Argument

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.fleet import gpu_name
from gpuwarden_cli.output.terminal import print_json, say
from gpuwarden_common.errors import UserError
from gpuwarden_sinks.api.models import AckRequest, AckResult, Selection, UnhealthyGpu

_TIMEOUT_SECONDS = 20


def command(
    subject: Annotated[
        str, Argument(metavar="NODE|NODE:INDEX|UUID", help="A GPU, or all those of a node.")
    ],
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Clear a latched CRIT fault, once the GPU is reset, replaced or found to be fine."""
    client = Client(load_settings(config), server)
    result = client.post("/api/v1/ack", AckResult, AckRequest(subject, by=_user()))
    unconfirmed = _still_latched(client, result.sent)
    cleared = [gpu for gpu in result.sent if gpu not in unconfirmed]
    if as_json:
        print_json({"cleared": cleared, "unconfirmed": unconfirmed, "refused": result.refused})
    else:
        for gpu in cleared:
            say(f"Cleared {_name(gpu)}: {'; '.join(gpu.reasons)}.")
        if not (result.sent or result.refused):
            say(f"{subject} has no latched fault. WARN and HOT clear by themselves.")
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


def _name(gpu: UnhealthyGpu) -> str:
    return gpu_name(gpu.node, gpu.index, gpu.uuid)


def _user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return ""
