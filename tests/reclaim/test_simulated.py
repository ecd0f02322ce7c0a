"""The reclaimer without Kubernetes."""

from pathlib import Path

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuwarden_sinks.actions.leadership import SoleServer
from gpuwarden_sinks.events.objects import targets_of
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.simulated import SimulatedCluster
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import Store
from tests.reclaim.test_judgement import A, B, member, timeline
from tests.support.messages import Timeline, facts, gpu

ENFORCE = ReclaimSettings(mode="enforce")


def context(node, cluster="default"):
    return ServerContext(cluster, node.fleet, Store(), CollectorRegistry(), Path(), "", None)


async def test_by_default_it_warns_after_thirty_minutes_and_stops_fifteen_later():
    node, stopped = timeline(member(A)), []
    cluster = SimulatedCluster(node.fleet.now_ms, lambda _, is_so: stopped.append(is_so))
    reclaimer = Reclaimer(context(node), ENFORCE, cluster, SoleServer())
    minutes = {}
    while not stopped and node.minute < 60:
        node.step([gpu(0.0, A)])
        await reclaimer.step()
        for entry in reclaimer.status().log:
            minutes.setdefault(entry.action, node.minute)

    assert 30 <= minutes["announced"] <= 31
    assert 15 <= minutes["reclaimed"] - minutes["announced"] <= 16
    await reclaimer.commands.undo("ml/hog")
    assert stopped == [True, False]


def enforcer(node, cluster="default"):
    simulated = SimulatedCluster(node.fleet.now_ms, lambda *_: None)
    return Reclaimer(context(node, cluster), ENFORCE, simulated, SoleServer())


async def test_each_clusters_server_leaves_the_others_findings_open_while_that_cluster_lives():
    node = timeline(member(A)).run(31, [gpu(0.0, A)])
    ours, theirs = enforcer(node), enforcer(node, "elsewhere")

    await ours.step()
    await theirs.step()
    assert ("reclaim", "notice") in node.open()

    node.wait(70)
    await theirs.step()
    assert ("reclaim", "notice") not in node.open()


async def test_a_price_that_covers_only_some_gpus_says_so():
    gpus = [gpu(0.0, A, price_usd_per_hour=0.526), gpu(0.0, B, index=1)]
    node = Timeline().feed(facts(member(A), member(B))).run(31, gpus)
    reclaimer = enforcer(node)
    while not reclaimer.status().done and node.minute < 60:
        node.step(gpus)
        await reclaimer.step()

    said = [entry.reason for entry in reclaimer.status().log if entry.workload]
    assert ["at least $0.526 an hour (1 GPU unpriced)" in text for text in said] == [True, True]
    assert reclaimer.status().done[0].unpriced_gpus == 1


async def test_events_skip_a_warning_by_its_phase_whatever_it_says():
    node = timeline(member(A)).run(31, [gpu(0.0, A)])
    reclaimer, seen = enforcer(node), []
    node.fleet.on_finding.append(seen.append)
    while not reclaimer.status().done and node.minute < 60:
        node.step([gpu(0.0, A)])
        await reclaimer.step()

    phases = {each.reclaim_phase: each for each in seen if each.reclaim_phase}
    warning, stop = phases["announced"], phases["reclaimed"]
    assert not targets_of(replace(warning, summary=stop.summary))
    assert targets_of(replace(stop, summary=warning.summary))
