import pytest

from tests.support.gpus.node import Gpus
from tests.support.processes import free_port
from tests.support.stack import Stack


@pytest.fixture
def following():
    """Give `agent`, among some commands, the flag that makes it follow a Prometheus."""
    return lambda commands, url: [
        f"{c} --prometheus {url}" if c == "agent" else c for c in commands
    ]


@pytest.fixture
def gpus():
    with Gpus(2) as node:
        yield node


@pytest.fixture
def alone(tmp_path):
    """A stack whose Kafka does not exist."""
    with Stack(f"127.0.0.1:{free_port()}", tmp_path) as stack:
        yield stack
