"""The reclaimer without Kubernetes."""

from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_schemas._internal.kubernetes import KubernetesSettings
from gpuwarden_sinks.reclaim.parts import build
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.simulated import SimulatedCluster
from gpuwarden_sinks.server import Context
from gpuwarden_sinks.store import Store
from tests.reclaim.test_judgement import A, member, timeline
from tests.support.messages import gpu

ENFORCE = ReclaimSettings(mode="enforce")


def context(node):
    return Context("default", node.fleet, Store(), CollectorRegistry(), Path(), "", None)


def test_enforcing_with_no_cluster_is_refused_at_the_start():
    with pytest.raises(UserError, match="no Kubernetes to act on"):
        build(context(timeline()), ENFORCE, KubernetesSettings())


async def test_by_default_it_warns_after_thirty_minutes_and_stops_fifteen_later():
    node, stopped = timeline(member(A)), []
    cluster = SimulatedCluster(node.fleet.now_ms, lambda _, is_so: stopped.append(is_so))
    (reclaimer,) = build(context(node), ENFORCE, KubernetesSettings(), cluster=cluster)
    minutes = {}
    while not stopped and node.minute < 60:
        node.step([gpu(0.0, A)])
        await reclaimer.step()
        for entry in reclaimer.status().log:
            minutes.setdefault(entry.action, node.minute)

    assert 30 <= minutes["announced"] <= 31
    assert 15 <= minutes["reclaimed"] - minutes["announced"] <= 16
    await reclaimer.orders.undo("ml/hog")
    assert stopped == [True, False]
