"""Options that several commands share."""

import getpass
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

Config = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="Settings file. Default: $GPUWARDEN_CONFIG."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Kafka = Annotated[
    str | None, Option("--kafka", metavar="HOST:PORT", help="Brokers. Default: kafka.bootstrap.")
]
Listen = Annotated[str, Option("--listen", metavar="HOST:PORT", help="Where to serve HTTP.")]
Nodes = Annotated[
    str | None,
    Option("--nodes", metavar="LIST", help="Read these nodes over SSH, such as 'node[51-53]'."),
]
Prometheus = Annotated[
    str | None,
    Option(
        "--prometheus",
        metavar="URL",
        help="Read the whole fleet from this Prometheus.",
    ),
]
SshUser = Annotated[str | None, Option("--ssh-user", metavar="USER", help="User on those nodes.")]
Server = Annotated[
    str | None,
    Option("--server", metavar="URL", help="The server. Default: http.url, or this host."),
]

SERVER_ADDRESS = "127.0.0.1:9470"
AGENT_ADDRESS = "127.0.0.1:9471"
STREAM_ADDRESS = "127.0.0.1:9472"
CLUSTER_AGENT_ADDRESS = "127.0.0.1:9473"


def user_name() -> str:
    """Return who runs this command, for the server's records."""
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return ""
