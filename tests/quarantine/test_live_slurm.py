import os

import pytest

from gpuwarden_agent.slurm.facts import node_facts
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.quarantine import scheduler_nodes
from gpuwarden_cli.doctor.schedulers import check_slurm
from gpuwarden_common.shell import LocalShell
from gpuwarden_common.slurm.client import Slurm
from gpuwarden_sinks.actions.leadership import SoleServer
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from gpuwarden_sinks.quarantine.slurm import OPT_OUT_FEATURE
from tests.node.live_slurm import LiveSlurm
from tests.quarantine.world import World
from tests.support.processes import eventually

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="Slurm's daemons need root"),
]


async def test_real_slurm_drains_a_faulty_node_and_gives_way_to_people(monkeypatch):
    async def state(name):
        (node,) = await Slurm(LocalShell()).nodes(name)
        facts = node_facts("default", node, [], None)
        return facts.cordoned and (facts.cordoned_by or "person"), node.reason

    async def fail(name):
        world.fail(name)
        await world.run(20)

    async def repair(name):
        world.repair(name)
        await world.run(80)

    with LiveSlurm() as slurm:
        monkeypatch.setenv("PATH", f"{slurm.bin}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("SLURM_CONF", str(slurm.folder / "slurm.conf"))
        settings = Settings(quarantine=QuarantineSettings(cordon=True))
        assert [c.status for c in await check_slurm(settings) if c.subject == "quarantine"] == [
            "ok"
        ]
        world = World(lambda: (scheduler_nodes(settings), SoleServer()))
        world.add("node51"), world.add("node52"), world.add("node[51-52]")
        world.serve(cordon=True, breaker_ratio=1)

        def job(id_):
            return slurm.run("squeue", "--noheader", "--format=%T %N", f"--jobs={id_}").strip()

        await fail("node[51-52]")
        assert "no node called" in world.last()

        working = slurm.submit("--gres=gpu:t4:1")
        eventually(lambda: job(working) == "RUNNING node52")
        await fail("node52")
        who, reason = await state("node52")
        assert who == "gpuwarden"
        incident = world.fleet.incident_on("default/node52")
        assert reason.startswith(f"gpuwarden: incident {incident.id}: GPU 0 is CRIT (xid_79)")
        waiting, elsewhere = slurm.submit("--gres=gpu:t4:1"), slurm.submit("--gres=gpu:1")
        eventually(lambda: job(elsewhere) == "RUNNING node51")
        assert (job(working), job(waiting)) == ("RUNNING node52", "PENDING")
        await repair("node52")
        assert await state("node52") == (False, "")
        eventually(lambda: job(waiting) == "RUNNING node52", timeout=120)

        await fail("node52")
        slurm.run("scontrol", "update", "NodeName=node52", "State=RESUME")
        await world.run(30)
        assert await state("node52") == (False, "")
        await repair("node52")

        slurm.run("scontrol", "update", "NodeName=node52", "State=DRAIN", "Reason=new fan")
        await fail("node52")
        await repair("node52")
        assert "stays cordoned" in await world.server.release("node52")
        who, reason = await state("node52")
        assert (who, reason.split(" [")[0]) == ("person", "new fan")

        await fail("node51")
        opt_out = f"AvailableFeatures=ib,big,{OPT_OUT_FEATURE}"
        slurm.run("scontrol", "update", "NodeName=node51", opt_out)
        await repair("node51")
        assert (await state("node51"))[0] == "person"
