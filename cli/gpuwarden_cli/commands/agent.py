"""`gpuwarden agent`."""

import json
import os
import sys

from gpuwarden_cli.options import AGENT_ADDRESS, Config, Kafka, Listen, Nodes, SshUser


def command(
    config: Config = None,
    kafka: Kafka = None,
    listen: Listen = AGENT_ADDRESS,
    nodes: Nodes = None,
    ssh_user: SshUser = None,
) -> None:
    """Sample this node's GPUs, or other nodes' over SSH, and publish to Kafka."""
    options = json.dumps([config and str(config), kafka, listen, nodes, ssh_user])
    # The command-line libraries take a fifth of the agent's memory and cannot be unloaded, so the
    # same process starts over without them.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "gpuwarden_cli.agent", options])
