"""Fixtures for real services. Each starts on first use, once per test process."""

import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.support.kafka import ContainerKafka, Kafka, docker_answers
from tests.support.processes import Daemon


@pytest.fixture(scope="session")
def kafka() -> Iterator[Kafka | ContainerKafka]:
    """A shared broker: use `.bootstrap`. A test that stops a broker makes its own `Kafka()`."""
    with ContainerKafka() if docker_answers() else Kafka() as cluster:
        yield cluster


@pytest.fixture
def topic_prefix() -> str:
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def daemon() -> Iterator[Callable[..., Daemon]]:
    """`daemon("serve", ..., env={...})` starts gpuwarden and waits for it, unless `ready=False`."""
    daemons: list[Daemon] = []

    def start(*args: object, env: dict[str, str] | None = None, ready: bool = True) -> Daemon:
        daemons.append(started := Daemon(*args, env=env).start())
        return started.wait_ready() if ready else started

    yield start
    for started in daemons:
        started.kill()


@pytest.fixture(scope="session")
def recordings() -> Path:
    folder = Path(__file__).parents[2] / "shared" / "recordings"
    if not folder.is_dir():
        pytest.skip("needs recordings: ../shared/recordings is absent")
    return folder
