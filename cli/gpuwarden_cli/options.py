"""Options that several commands share."""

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
Server = Annotated[
    str | None,
    Option("--server", metavar="URL", help="The server. Default: http.url, or this host."),
]

SERVER_ADDRESS = "127.0.0.1:9470"
AGENT_ADDRESS = "127.0.0.1:9471"
STREAM_ADDRESS = "127.0.0.1:9472"
CLUSTER_AGENT_ADDRESS = "127.0.0.1:9473"
