"""The metric reference, from the registries of daemons that are put together but never run."""

import asyncio
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from prometheus_client import CollectorRegistry

from gpuwarden_agent.kafka.publisher import Publisher
from gpuwarden_agent.node.agent import NodeAgent
from gpuwarden_agent.prometheus.follower import Follower
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.schedulers import scheduler_watcher
from gpuwarden_cli.daemons.server import Server
from gpuwarden_cli.daemons.state_folder import StateFolder
from gpuwarden_common import clock
from gpuwarden_common.prometheus_settings import PrometheusSettings
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.incidents.publisher import IncidentPublisher
from gpuwarden_sinks.server.kafka import KafkaReader, KafkaWriter
from gpuwarden_sinks.server.service import run_services
from gpuwarden_stream.worker.worker import Worker
from tools.docs.markdown import code, table

_NEVER_CALLED = "http://127.0.0.1:9"
_KUBECONFIG = {
    "current-context": "docs",
    "contexts": [{"name": "docs", "context": {"cluster": "docs", "user": "docs"}}],
    "clusters": [{"name": "docs", "cluster": {"server": _NEVER_CALLED}}],
    "users": [{"name": "docs", "user": {}}],
}


class Family(NamedTuple):
    name: str
    type: str
    labels: tuple[str, ...]
    help: str


def reference() -> str:
    sections = []
    for daemon, offered in families().items():
        rows = [(f"`{f.name}`", f.type, code(f.labels), f.help) for f in offered]
        sections += [f"## `{daemon}`", table(("Metric", "Type", "Labels", "Meaning"), rows)]
    return "\n\n".join(sections)


def families() -> dict[str, list[Family]]:
    """Return what each daemon can offer, with every optional part turned on."""
    with tempfile.TemporaryDirectory() as folder:
        registries = asyncio.run(_registries(_all_on(Path(folder))))
        return {daemon: sorted(_families(registry)) for daemon, registry in registries.items()}


def _all_on(folder: Path) -> Settings:
    (kubeconfig := folder / "kubeconfig").write_text(json.dumps(_KUBECONFIG))
    values = {
        "state_dir": str(folder),
        "kubernetes": {"kubeconfig": str(kubeconfig)},
        "prices": {"karpenter_url": _NEVER_CALLED},
        "fragmentation": {"extender": {"enabled": True}},
    }
    return msgspec.convert(values, Settings)


async def _registries(settings: Settings) -> dict[str, CollectorRegistry]:
    agent, cluster_agent, stream = CollectorRegistry(), CollectorRegistry(), CollectorRegistry()
    publish = Publisher(settings.kafka, agent).publish
    NodeAgent(settings.cluster, settings.agent, settings.sources, settings.prices, publish, agent)
    Follower(settings.cluster, PrometheusSettings(url=_NEVER_CALLED), settings.prices, 1, agent)
    scheduler_watcher(settings, Publisher(settings.kafka, cluster_agent).publish, cluster_agent)
    Worker(settings.kafka, settings.stream, settings.rules, stream)

    fleet = Fleet(clock.now_ms)
    writer = KafkaWriter(settings.kafka, fleet)
    server = Server(settings, fleet, writer.acknowledge, from_kafka=True)
    serve = server.context.registry
    StateFolder(settings, server.history, serve)
    IncidentPublisher(server.context, server.incidents.decider.records, writer.send_incidents)
    KafkaReader(settings.kafka, fleet, serve)
    supervisor = asyncio.create_task(run_services([], serve))
    await asyncio.sleep(0)
    supervisor.cancel()
    return {"serve": serve, "stream": stream, "agent": agent, "cluster-agent": cluster_agent}


def _families(registry: Any) -> Iterator[Family]:
    # prometheus-client has no public way to the labels of a family that has no series yet.
    for collector in registry._collector_to_names:
        for family in getattr(collector, "describe", collector.collect)():
            if family.name.startswith("gpuwarden_"):
                labels = (family if hasattr(family, "_labelnames") else collector)._labelnames
                name = family.name + ("_total" if family.type == "counter" else "")
                yield Family(name, family.type, tuple(labels), family.documentation)
