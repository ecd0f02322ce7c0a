"""Reclaiming only for waiting requests, the dry run of inform mode, and what the server lists."""

import asyncio
from functools import partial
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from gpuwarden_cli.commands.reclaim import dry_run
from gpuwarden_cli.daemons.runtime import serving
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Demand, PendingRequest, Workload
from gpuwarden_sinks.actions.leadership import SoleServer
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.backtest import Backtest
from gpuwarden_sinks.fragmentation.plans import unblocking
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.simulated import SimulatedCluster
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import Store
from tests.reclaim.test_judgement import HOG, OTHER, A, member
from tests.support.messages import Timeline, facts, gpu, pod

GPU = "nvidia.com/gpu"


class Site:
    """One node, where `hog` and `other` each hold an idle GPU that costs $1 an hour."""

    def __init__(self, other_opts_in=True, **settings):
        self.node, self.store = Timeline(), Store()
        self.settings = ReclaimSettings(breaker_ratio=1, **settings)
        self.cluster = SimulatedCluster(self.node.fleet.now_ms, lambda *_: None)
        self.backtest = Backtest(self.node.fleet, AlertSettings(), self.settings)
        self.wanted_gpus, self.activity = 0, 0.0
        holders = member(A), member(OTHER, "other", reapable=other_opts_in)
        self.node.feed(facts(*holders, price_usd_per_hour=2, allocatable={GPU: 2}))
        self.restart()

    def restart(self):
        fleet = self.node.fleet
        context = ServerContext("default", fleet, self.store, CollectorRegistry(), Path(), "", None)
        self.server = Reclaimer(
            context, self.settings, self.cluster, SoleServer(), partial(unblocking, fleet)
        )

    async def until_minute(self, minute):
        while self.node.minute < minute:
            self.node.step([gpu(self.activity, A), gpu(0.0, OTHER, index=1)])
            request = PendingRequest(
                holder=pod("next"),
                workload=Workload(kind="Pod", name="next", namespace="ml"),
                since_ms=0,
                resource=GPU,
                count=self.wanted_gpus,
            )
            waiting = (request,) if self.wanted_gpus else ()
            now_ms = self.node.fleet.now_ms()
            self.node.fleet.apply(Demand(cluster="default", at_ms=now_ms, requests=waiting))
            await self.server.step()
            self.backtest.tick()

    def codes(self):
        return [veto.code for veto in self.server.explain(*HOG).vetoes]


@pytest.mark.parametrize(("wanted_gpus", "stops"), [(0, 0), (1, 1), (2, 2), (3, 0)])
async def test_no_more_is_stopped_than_a_waiting_request_needs(wanted_gpus, stops):
    site = Site(mode="enforce", only_for_demand=True)
    site.wanted_gpus = wanted_gpus
    await site.until_minute(64)
    assert len(site.server.status().done) == site.backtest.result().totals.reclaims == stops
    assert stops or site.codes() == ["no_demand"]


async def test_a_warning_is_withdrawn_if_the_request_has_gone_by_the_time_of_the_stop():
    site = Site(mode="enforce", only_for_demand=True)
    site.wanted_gpus = 1
    await site.until_minute(44)
    assert len(site.server.status().announced) == 1
    site.wanted_gpus = 0
    await site.until_minute(48)
    status = site.server.status()
    assert [entry.code for entry in status.log if entry.action == "cancelled"] == ["no_demand"]
    assert not (status.done or status.announced or site.backtest.result().reclaims)


async def test_a_snoozed_workload_does_not_keep_another_from_making_way():
    site = Site(mode="enforce", only_for_demand=True)
    site.wanted_gpus = 1
    await site.until_minute(5)
    await site.server.commands.snooze("ml/hog", 8)
    await site.until_minute(50)
    assert [each.workload.name for each in site.server.status().done] == ["other"]


async def test_inform_mode_keeps_what_it_would_have_stopped_across_a_restart():
    site = Site(other_opts_in=False)
    await site.until_minute(60)
    site.restart()
    assert len(site.server.dry_run().reclaims) == 2
    await site.until_minute(76)
    site.activity = 0.9
    await site.until_minute(106)

    found = site.server.dry_run()
    assert (found.opted_in.reclaims, found.opted_in.regrets) == (1, 1)
    assert (found.not_opted_in.reclaims, found.not_opted_in.regrets) == (1, 0)
    assert found.opted_in.cost_usd == pytest.approx(0.5, abs=0.05)
    assert found.not_opted_in.cost_usd == pytest.approx(1, abs=0.05)
    assert site.server.dry_run(limit=1, offset=1).reclaims == found.reclaims[1:]
    assert not site.server.status().log


async def test_a_snooze_is_listed_and_shows_at_once():
    site = Site(mode="enforce")
    await site.until_minute(32)
    assert site.codes() == []
    await site.server.commands.snooze("ml/hog", 1)
    assert site.codes() == ["snoozed"]
    site.restart()
    await site.until_minute(34)
    assert site.codes() == ["snoozed"]
    assert [each.workload.name for each in site.server.status().snoozed] == ["hog"]
    await site.server.commands.snooze("ml/hog", 0)
    assert (site.codes(), site.server.status().snoozed) == ([], [])
    with pytest.raises(UserError, match="There is no Deployment ml/ghost"):
        await site.server.commands.snooze("ml/Deployment/ghost", 1)


async def test_an_undone_reclaim_is_snoozed_and_no_longer_stopped():
    site = Site(mode="enforce")
    await site.until_minute(48)
    await site.server.commands.undo("ml/hog")
    status = site.server.status()
    assert [each.workload.name for each in status.stopped] == ["other"]
    assert [each.workload.name for each in status.snoozed] == ["hog"]


async def test_the_command_shows_what_would_have_been_saved(capsys):
    site = Site(other_opts_in=False)
    await site.until_minute(76)
    routes = site.server.routes()
    async with serving("127.0.0.1:0", CollectorRegistry(), lambda: None, routes) as url:
        await asyncio.to_thread(dry_run, server=url)
    said = " ".join(capsys.readouterr().out.split())
    assert "Opted in: 1 workload would have been stopped." in said
    assert "ml/Deployment/other: 1 GPU, not opted in. That would have released 0.5" in said
