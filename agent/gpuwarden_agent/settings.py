"""Settings for the node agent."""

import os
import socket
from typing import Annotated

from gpuwarden_common.settings import Section, about


class AgentSettings(Section, frozen=True):
    """What the node agent watches, and how often."""

    node: Annotated[
        str,
        about(
            "This node's name, as the scheduler spells it. Empty: $NODE_NAME, or else the host "
            "name up to its first dot.",
            max_length=253,
        ),
    ] = ""
    interval_seconds: Annotated[float, about("Time between samples.", ge=0.1, le=60)] = 10
    batch_samples: Annotated[
        int,
        about(
            "How many quiet samples go to Kafka in one request. None waits over a minute, and news "
            "goes at once. With 1, each sample is sent as it is taken.",
            ge=1,
            le=60,
        ),
    ] = 6
    buffer_mib: Annotated[
        float,
        about(
            "Samples kept for each node while Kafka is down. 8 holds about four hours of 8 GPUs.",
            gt=0,
            le=4096,
        ),
    ] = 8
    kubelet_socket: Annotated[str, about("The kubelet's pod-resources socket.", min_length=1)] = (
        "/var/lib/kubelet/pod-resources/kubelet.sock"
    )
    ssh_nodes: Annotated[
        str, about("Nodes to read over SSH in place of this one, such as `node[51-53],big1`.")
    ] = ""
    ssh_user: Annotated[str, about("User on those nodes. Empty: as SSH is configured.")] = ""

    @property
    def node_name(self) -> str:
        return self.node or os.environ.get("NODE_NAME") or socket.gethostname().partition(".")[0]
