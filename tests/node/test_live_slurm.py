import os

import pytest

from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.slurm.watcher import SlurmWatcher
from gpuwarden_common.shell import LocalShell
from gpuwarden_common.slurm.client import Slurm
from gpuwarden_schemas import Demand, JobOutcome, NodeFacts
from tests.node.helpers import names, reading, running, until
from tests.node.live_slurm import LiveSlurm

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="Slurm's daemons need root"),
]


async def test_real_slurm_names_holders_demand_and_outcomes(finder, monkeypatch):
    messages = []

    def latest(kind, **where):
        found = (m for m in reversed(messages) if isinstance(m, kind))
        return next((m for m in found if all(getattr(m, k) == v for k, v in where.items())), None)

    with LiveSlurm() as slurm:
        monkeypatch.setenv("PATH", f"{slurm.bin}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("SLURM_CONF", str(slurm.folder / "slurm.conf"))
        settings = ClusterAgentSettings(repeat_seconds=1)
        holders, client = finder("node52"), Slurm(LocalShell())

        async def held(*expected):
            return names(await holders.with_holders(reading())) == list(expected)

        async with running(SlurmWatcher("lab", settings, PriceSettings(), messages.append)):
            assert await held("", "", "", "")
            idle = slurm.submit("--gres=gpu:t4:2", "--job-name=idle job")
            await until(lambda: held(idle, idle, "", ""))
            await until(lambda: (f := latest(NodeFacts, node="node52")) and f.holders)
            (holder,) = (await holders.with_holders(reading()))[0].holders
            assert (holder.user, holder.namespace, holder.job_name) == (
                "root",
                "vision",
                "idle job",
            )
            assert latest(NodeFacts, node="node52").holders[0].holder == holder

            big = slurm.submit("--gres=gpu:t4:4", script="false")
            (request,) = await until(lambda: latest(Demand).requests)
            assert (request.holder.name, request.count) == (big, 4)

            slurm.run("scancel", idle)
            assert (await until(lambda: latest(JobOutcome, result="failed"))).holder.name == big
            assert latest(JobOutcome, result="cancelled").holder == holder
            await until(lambda: held("", "", "", ""))

        async def accounted():
            return holder in [job.holder for job in await client.ended_jobs(600)]

        await until(accounted)
        assert await client.jobs("999") == await client.nodes("nope") == []
