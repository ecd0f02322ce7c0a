"""Owners and prices of the past, which Kubernetes has forgotten and kube-state-metrics has not."""

from contextlib import suppress

from msgspec.structs import replace

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.prometheus import PrometheusReader
from gpuwarden_agent.recordings.prometheus_facts import PastFacts
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.clock import now_ms
from gpuwarden_common.errors import UserError
from gpuwarden_common.prometheus import PrometheusClient
from gpuwarden_schemas import NodeFacts, NodeSample
from gpuwarden_stream.engine.holdings import HolderLookup


def read_past_facts(settings: Settings, page: list[NodeSample]) -> dict[tuple[str, int], NodeFacts]:
    """Return facts by their sample's node and time. It blocks. After a failure there are none."""
    client = PrometheusClient.from_settings(settings.prometheus, timeout_seconds=20)
    context = ReadContext(cluster=settings.cluster)
    with suppress(UserError):
        names = client.metric_names(page[0].at_ms, now_ms())
        reader = PrometheusReader(client, context)
        teams, policies = settings.cluster_agent.team_labels, settings.rules.label_keys
        facts = PastFacts(reader, names, context, teams, policies, settings.prices)
        return {(f.key, f.at_ms): f for f in facts.with_facts(page) if isinstance(f, NodeFacts)}
    return {}


def with_past(
    current: NodeFacts | None, past: NodeFacts, last: NodeFacts | None
) -> NodeFacts | None:
    """Return the current facts with the past's pods and price, if that adds to the `last` given."""
    facts = past
    if current is not None:
        knows = HolderLookup(current.node, current.holders).knows
        ended = tuple(each for each in past.holders if not knows(each.holder))
        facts = replace(current, holders=current.holders + ended)
        if current.price_source == past.price_source:
            facts.price_usd_per_hour = past.price_usd_per_hour
    # Facts that come with a node's last sample would make its removal look like a failure.
    if last and last.price_usd_per_hour == facts.price_usd_per_hour:
        return None if all(each in last.holders for each in facts.holders) else facts
    return facts
