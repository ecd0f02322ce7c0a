"""The process that `gpuwarden agent` becomes, once it has read its options."""

import asyncio
import json
import sys
from pathlib import Path

from gpuwarden_agent.node.agent import NodeAgent, shells
from gpuwarden_agent.publisher import Publisher
from gpuwarden_cli.daemon import new_registry, run_daemon, serving
from gpuwarden_cli.settings import Settings
from gpuwarden_cli.settings_loader import load_settings
from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_schemas._internal.text import printable


async def _work(settings: Settings, listen: str) -> None:
    registry = new_registry()
    buffer_bytes = int(settings.agent.buffer_mib * 2**20) * len(shells(settings.agent))
    publisher = Publisher(settings.kafka, registry, buffer_bytes)
    agent = NodeAgent(
        settings.cluster,
        settings.agent,
        settings.sources,
        settings.prices,
        publisher.publish,
        registry,
    )
    async with (
        serving(listen, registry, lambda: agent.not_ready() or publisher.not_ready()),
        asyncio.TaskGroup() as group,
    ):
        group.create_task(agent.run())
        group.create_task(publisher.run())


def _main() -> None:
    config, kafka, listen, nodes, ssh_user = json.loads(sys.argv[1])
    try:
        settings = load_settings(config and Path(config), kafka=kafka).over_ssh(nodes, ssh_user)
        run_daemon(settings, _work(settings, listen))
    except UserError as error:
        sys.exit(f"gpuwarden: {printable(str(error))}")


if __name__ == "__main__":
    _main()
