"""Reclaiming on a real Slurm, with a real mail server."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.schedulers import check_slurm
from gpuwarden_common.shell import LocalShell
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.owners.service import Owners
from gpuwarden_sinks.owners.settings import OwnerSettings
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.server.store import Store
from gpuwarden_sinks.silences.service import Silences
from tests.node.live_slurm import LiveSlurm
from tests.pipeline.test_wiring import service_names
from tests.reclaim.slurm_world import SlurmWorld
from tests.reclaim.test_slurm import KEEP, Commands
from tests.support.mail import MailServer
from tests.support.processes import eventually

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="Slurm's daemons need root"),
]
OWNERS = OwnerSettings(email="site", domains=("example.com",), slurm_address="{user}@example.com")


@pytest.fixture(scope="module")
def live():
    with LiveSlurm() as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{slurm.bin}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("SLURM_CONF", str(slurm.folder / "slurm.conf"))
        yield slurm


@pytest.fixture
def slurm(live):
    yield live
    live.run("scancel", "--user=root")
    eventually(lambda: not states(live))


def states(slurm):
    lines = slurm.run("squeue", "--noheader", "--array", "--format=%i %T").splitlines()
    return dict(line.split() for line in lines)


def running(slurm):
    return {id_ for id_, state in states(slurm).items() if state == "RUNNING"}


@asynccontextmanager
async def mailing(world, mail, **settings):
    services = []

    def owners(context):
        alerts = AlertSettings(email={"site": mail.settings()})
        services.append(Owners(context, OWNERS, alerts, Silences(context)))
        return services[0]

    world.serve(owners, **settings)
    task = asyncio.create_task(services[0].run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def test_only_the_idle_task_goes_and_only_after_its_user_was_mailed(slurm, tmp_path):
    array = slurm.submit("--array=1-4%3", "--gres=gpu:a100:1", "--job-name=--user=root; $(id)")
    kept = slurm.submit("--gres=gpu:t4:1")
    mixed = slurm.run(
        *("sbatch", "--parsable", "--output=/dev/null", "--account=vision", "--gres=gpu:a100:1"),
        *(":", "--account=vision", "--gres=gpu:t4:1", "--wrap=sleep 3600"),
    ).strip()
    others = {f"{array}_1", f"{array}_3", kept, f"{mixed}+0", f"{mixed}+1"}
    eventually(lambda: running(slurm) == others | {f"{array}_2"})
    world = SlurmWorld(LocalShell())
    world.activity = {f"{array}_{task}": 0.9 for task in (1, 3, 4)}

    async with (
        MailServer(tmp_path, tls="none") as mail,
        mailing(world, mail, slurm_partitions=("batch",)),
    ):
        slurm.run("scontrol", "update", f"JobId={kept}", f"Comment={KEEP}")
        mail.data_reply = "451 Try again later"
        await world.until("refused")
        await world.run(60)
        assert "has not been warned" in world.explain(array).summary
        assert running(slurm) == others | {f"{array}_2"}

        mail.data_reply = None
        await world.until("reclaimed")
        (warning,) = [body for body in mail.bodies if "will cancel" in body]
        assert f"Slurm job {array}_2 after" in " ".join(warning.split())
        assert set(mail.recipients) == {"root@example.com"}
        assert (world.codes(kept), world.codes(mixed)) == (["not_opted_in"], ["heterogeneous"])
        eventually(lambda: running(slurm) == others | {f"{array}_4"}, timeout=120)

        # The last task's own JobId is the array's, and a bare one would cancel every task.
        del world.activity[f"{array}_4"]
        await world.run(300)
        eventually(lambda: set(states(slurm)) == others)
        assert [each.released_gpu_hours > 0 for each in world.reclaimer.status().done] == [True] * 2


async def test_a_job_that_is_requeued_after_its_warning_is_left_alone(slurm):
    job = slurm.submit("--gres=gpu:1", "--comment=gpuwarden.io/reapable=true")
    eventually(lambda: running(slurm) == {job})
    world = SlurmWorld(LocalShell())
    world.serve(lambda _: Commands())
    await world.until("announced")
    world.frozen = True
    slurm.run("scontrol", "requeue", job)
    eventually(lambda: states(slurm)[job] == "PENDING")
    await world.until("cancelled")
    assert (states(slurm), world.log("cancelled")[0].code) == ({job: "PENDING"}, "replaced")


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_server_killed_around_scancel_cancels_once(slurm, tmp_path, moment):
    job, path = slurm.submit("--gres=gpu:1"), tmp_path / "server.sqlite"
    eventually(lambda: running(slurm) == {job})
    crashed = subprocess.run([sys.executable, "-m", "tests.reclaim.slurm_crash", path, moment])
    assert crashed.returncode == -signal.SIGKILL
    assert (job in running(slurm)) == (moment == "before")

    world, notifier = SlurmWorld(LocalShell()), Commands()
    for _ in range(20):
        await world.sample()
    world.serve(lambda _: notifier, Store(path), slurm_accounts=("vision",))
    await world.until("reclaimed")
    status = world.reclaimer.status()
    assert (len(status.done), status.breaker.reclaimed, running(slurm)) == (1, 1, set())
    assert len(notifier.warnings) == (moment == "before")


async def test_doctor_checks_the_rights_and_the_partitions(slurm):
    async def found(*partitions):
        reclaim = ReclaimSettings(mode="enforce", slurm_partitions=partitions)
        settings = Settings(reclaim=reclaim, owners=OwnerSettings(slurm_address="{user}"))
        return [c.status for c in await check_slurm(settings) if c.subject == "reclaiming"]

    assert (await found("batch"), await found("bacth")) == (["ok"], ["warning"])


def test_a_server_enforces_where_only_slurm_is_configured(slurm, tmp_path):
    assert {"reclaim", "owners"} <= service_names(tmp_path, reclaim=ReclaimSettings(mode="enforce"))
