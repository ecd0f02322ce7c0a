"""Fixtures for real services. Kafka and Kubernetes start on first use, once per test process.

The docstring of each module in tests/support shows how to use its service.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tests.support import skips
from tests.support.alertmanager import Alertmanager
from tests.support.kafka import ContainerKafka, Kafka, docker_answers
from tests.support.pagerduty import PagerDuty
from tests.support.processes import Daemon

# These are slow to import, so their fixtures do it.
if TYPE_CHECKING:
    from playwright.sync_api import Page

    from tests.support.kubernetes import Kubernetes
    from tests.support.stack import Stack


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(skips)


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_cluster() -> Iterator[None]:
    """Code under test must not find a real cluster through the developer's own environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", os.devnull)
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield


@pytest.fixture(scope="session")
def kafka() -> Iterator[Kafka | ContainerKafka]:
    """A shared broker: use `.bootstrap`. A test that stops a broker makes its own `Kafka()`."""
    with ContainerKafka() if docker_answers() else Kafka() as cluster:
        yield cluster


@pytest.fixture
def topic_prefix() -> str:
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def kubernetes() -> Iterator["Kubernetes"]:
    """A shared cluster. A test that stops or reconfigures a part makes its own `Kubernetes()`."""
    from tests.support.kubernetes import Kubernetes

    with Kubernetes() as cluster:
        yield cluster


@pytest.fixture
def namespace(kubernetes: "Kubernetes") -> Iterator[str]:
    name = kubernetes.create_namespace()
    yield name
    kubernetes.delete_namespace(name)


@pytest.fixture
def add_node(kubernetes: "Kubernetes", namespace: str) -> Iterator[Callable[..., str]]:
    """`add_node(name=None, gpus=8, labels=..., annotations=...)` returns the new node's name.

    Only pods built for this test's `namespace` select these nodes, which are removed afterwards.
    """
    names: list[str] = []

    def add(name: str | None = None, *args: Any, **options: Any) -> str:
        name = name or f"{namespace}-node-{len(names)}"
        names.append(kubernetes.add_node(name, *args, pool=namespace, **options))
        return name

    yield add
    for name in names:
        kubernetes.delete_node(name)


@pytest.fixture
def pagerduty() -> Iterator[PagerDuty]:
    with PagerDuty() as server:
        yield server


@pytest.fixture
def alertmanager() -> Iterator[Alertmanager]:
    with Alertmanager() as server:
        yield server


@pytest.fixture
def page() -> Iterator["Page"]:
    from tests.support.browser import open_page

    uncaught: list[Exception] = []
    with open_page() as opened:
        opened.on("pageerror", lambda error: uncaught.append(error))
        yield opened
    assert not uncaught, f"The page threw {uncaught}"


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
    from tests.support.replay import RECORDINGS

    if not RECORDINGS.is_dir():
        pytest.skip("needs recordings: ../shared/recordings is absent")
    return RECORDINGS


@pytest.fixture
def stack(kafka: Kafka | ContainerKafka, tmp_path: Path) -> Iterator["Stack"]:
    from tests.support.stack import Stack

    with Stack(kafka.bootstrap, tmp_path) as started:
        yield started
