"""The cluster agent when its way to the API server is cut."""

import asyncio
import json
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from gpuwarden_agent.kubernetes import watch_cache
from tests.support.kubernetes import Kubernetes
from tests.support.manifests import gpu_pod


class Relay:
    """A TCP relay on loopback. While `cut`, it drops every connection."""

    def __init__(self, port):
        self.cut = False
        self.refused = 0
        self._port = port
        self._writers = []
        self._frozen = set()

    def sever(self):
        self.cut = True
        for writer in self._writers:
            writer.transport.abort()

    def freeze(self):
        """Leave today's connections open and mute, as a NAT that forgot them does."""
        self._frozen.update(self._writers)

    async def serve(self, reader, writer):
        if self.cut:
            self.refused += 1
            writer.transport.abort()
            return
        upstream_reader, upstream = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, upstream]
        await asyncio.gather(self._copy(reader, upstream), self._copy(upstream_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer not in self._frozen:
                    writer.write(data)
        writer.close()


@pytest.fixture
async def relay(kubernetes, tmp_path):
    relay = Relay(urlsplit(kubernetes.url).port)
    server = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    config = json.loads(kubernetes.kubeconfig.read_text())
    port = server.sockets[0].getsockname()[1]
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port}"
    relay.kubeconfig = tmp_path / "kubeconfig"
    relay.kubeconfig.write_text(json.dumps(config))
    yield relay
    relay.sever()
    server.close()


async def test_a_stale_view_is_not_published_and_missed_changes_are_found(
    kubernetes, namespace, add_node, relay, start_agent
):
    kept, removed = add_node(), add_node()
    agent = start_agent(relay.kubeconfig, repeat_seconds=0.1)
    await agent.facts(removed)

    relay.sever()
    await agent.until(agent.watcher.not_ready)
    published = len(agent.messages)
    kubernetes.delete_node(removed)
    kubernetes.client.create(gpu_pod("meanwhile", namespace, node=kept))
    await agent.until(lambda: relay.refused >= 12)
    assert len(agent.messages) == published

    relay.cut = False
    await agent.facts(removed, lambda facts: facts.removed)
    await agent.facts(kept, lambda facts: len(facts.holders) == 1)


async def test_a_watch_that_died_without_a_word_is_replaced(
    kubernetes, namespace, add_node, relay, start_agent, monkeypatch
):
    monkeypatch.setattr(watch_cache, "_WATCH_SECONDS", 2)
    node = add_node()
    agent = start_agent(relay.kubeconfig)
    await agent.facts(node)
    relay.freeze()
    kubernetes.client.create(gpu_pod("unheard", namespace, node=node))
    await agent.facts(node, lambda facts: len(facts.holders) == 1)


async def test_an_expired_watch_is_followed_by_a_new_list(start_agent, monkeypatch, caplog):
    monkeypatch.setattr(watch_cache, "_WATCH_SECONDS", 1)
    with Kubernetes(api_server_flags=["--etcd-compaction-interval=1s"]) as cluster:
        namespace = cluster.create_namespace()
        node = cluster.add_node("a")
        agent = start_agent(cluster.kubeconfig)
        await agent.facts(node)

        def expired():
            cluster.request("POST", f"/api/v1/namespaces/{namespace}/configmaps", noise)
            return agent.watcher.not_ready() == "Listing pods again."

        noise = {"metadata": {"generateName": "noise-"}}
        await agent.until(expired)
        cluster.client.create(gpu_pod("later", namespace, node=node))
        await agent.facts(node, lambda facts: len(facts.holders) == 1)
        assert "Cannot watch" not in caplog.text
