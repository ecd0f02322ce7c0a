"""Reclaiming on Slurm, with its commands' output written out. See test_live_slurm.py too."""

import time

import pytest

from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import Completed, ShellError
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.backtest import Backtest
from gpuwarden_sinks.quarantine.slurm import SlurmNodes
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from tests.reclaim.slurm_world import SlurmWorld

KEEP, TAKE = "gpuwarden.io/reapable=false", "gpuwarden.io/reapable=true"
RECORD = """JobId={id} {group}JobName={name}
   UserId={user}(1000) GroupId=staff(50) MCS_label=N/A
   Priority=1 Nice=0 Account=vision QOS=normal
   JobState={state} Reason=None Dependency=(null)
   Requeue=1 Restarts={restarts} BatchFlag=1 Reboot=0 ExitCode=0:0
   StartTime={start} EndTime={start} Deadline=N/A
   Partition={partition} AllocNode:Sid=localhost:7297
   NodeList={nodes}
   NumNodes=1 NumCPUs=1 NumTasks=1 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
     Nodes={gpu_nodes} CPU_IDs=0 Mem=0 GRES=gpu:a100:1(IDX:{index})
   MinCPUsNode=1 MinMemoryNode=0 MinTmpDiskNode=0
   WorkDir=/scratch
   Comment={comment}
   StdErr=/dev/null

"""


class Killed(BaseException):
    """Ends the server in the middle of a step."""


class Commands:
    """Answers as Slurm's commands do, and stands in for the mail too."""

    def __init__(self):
        self.jobs, self.cancels, self.warnings = {}, [], []
        self.operator, self.obeys, self.dies, self.accounting = True, True, "", ""
        self.unreachable = self.mail_error = self.controller_error = ""

    def add(self, id_, array=None, **fields):
        self.jobs[id_] = {
            "id": id_,
            "array": array or id_,
            "exact": f"{array}_{id_ * 10}" if array else str(id_),
            "group": f"ArrayJobId={array} ArrayTaskId={id_ * 10} " if array else "",
            "name": "train",
            "user": "ada",
            "state": "RUNNING",
            "restarts": 0,
            "start": int(time.time()),
            "partition": "batch",
            "nodes": "node51",
            "gpu_nodes": "node51",
            "index": len(self.jobs),
            "comment": "",
        } | fields

    async def run(self, command, _):
        if command[0] == "sh":
            return Completed(0 if self.operator else 1, "", "")
        if command[2] == "sacct":
            return Completed(0, self.accounting, "")
        if command[2] == "scancel":
            return self._cancel(command[3:])
        if (asked := command[7:]) and self.controller_error:
            return Completed(1, "", self.controller_error)
        jobs = [j for j in self.jobs.values() if asked in ([], [str(j["id"])], [str(j["array"])])]
        return Completed(0, "".join(RECORD.format(**job) for job in jobs), "")

    def _cancel(self, arguments):
        if self.dies == "before":
            raise Killed
        self.cancels.append(" ".join(arguments))
        for job in self.jobs.values():
            if self.obeys and job["exact"] in arguments:
                job["state"] = "CANCELLED"
        if self.dies == "after":
            raise Killed
        return Completed(0, "", "")

    def why_unreachable(self, cluster, workload):
        return self.unreachable

    async def warn(self, cluster, workload, text):
        if self.mail_error:
            raise UserError(self.mail_error)
        self.warnings.append(text)


@pytest.fixture
def slurm():
    return Commands()


@pytest.fixture
def world(slurm):
    world = SlurmWorld(slurm)
    world.serve(lambda _: slurm, slurm_partitions=("batch",))
    return world


@pytest.mark.parametrize(
    ("settings", "comment", "cancelled"),
    [
        ({}, "", False),
        ({"slurm_partitions": ("fast",), "slurm_accounts": ("speech",)}, "", False),
        ({"slurm_partitions": ("batch",)}, "", True),
        ({"slurm_accounts": ("vision",)}, "", True),
        ({}, f"a sweep, {TAKE}", True),
        ({"slurm_accounts": ("vision",)}, f"two\nlines {KEEP}", False),
        ({}, f"{TAKE} {KEEP}", False),
        ({"mode": "inform"}, TAKE, False),
    ],
)
async def test_only_what_has_opted_in_is_cancelled(slurm, settings, comment, cancelled):
    slurm.add(5, comment=comment)
    world = SlurmWorld(slurm)
    world.serve(lambda _: slurm, **settings)
    await world.run(240)
    assert slurm.cancels == ["--state=RUNNING 5"] * cancelled
    assert len(slurm.warnings) == cancelled


async def test_only_the_idle_tasks_that_were_warned_go_and_their_release_is_verified(slurm, world):
    for id_ in (6, 7, 8, 9):
        slurm.add(id_, array=6)
    world.activity = {"6_80": 0.9, "6_90": 0.9}
    await world.until("announced")
    assert "cancel Slurm job 6_60, 6_70 after" in slurm.warnings[0]
    world.activity = {"6_70": 0.9, "6_80": 0.9}
    await world.until("reclaimed")
    assert slurm.cancels == ["--state=RUNNING 6_60"]
    with pytest.raises(UserError, match="There is no undo"):
        await world.reclaimer.commands.undo("vision/SlurmJob/6")

    await world.run(10)
    slurm.add(10, index=0, partition="fast")
    world.activity["10"] = 0.9
    await world.run(240)
    (done,) = world.reclaimer.status().done
    assert (done.gpus, done.cost_usd_per_hour) == (1, 1)
    assert 0 < round(done.saved_usd, 6) <= done.released_gpu_hours <= 250 / 3600
    assert world.codes(6) == ["breaker"]
    await world.reclaimer.commands.reset_breaker()
    await world.run(180)
    assert slurm.cancels[1:] == ["--state=RUNNING 6_90"]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"group": "HetJobId=5 HetJobOffset=0 "}, "heterogeneous"),
        ({"restarts": 1}, "replaced"),
        ({"start": int(time.time()) + 86_400}, "replaced"),
        ({"state": "SUSPENDED"}, "changing"),
        ({"nodes": "node51,cpu1"}, "no_sample"),
        ({"nodes": "node[51-52]", "gpu_nodes": "node[51-52]"}, "no_sample"),
        ({"comment": "x\n\nJobId=5 ArrayJobId=4 ArrayTaskId=1 JobName=x"}, "changing"),
    ],
)
async def test_a_job_in_doubt_is_not_even_warned(slurm, world, fields, code):
    slurm.add(5, **fields)
    world.silent = {"node52"}
    await world.run(240)
    assert (slurm.warnings, slurm.cancels, world.codes(5)) == ([], [], [code])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"restarts": 1}, "replaced"),
        ({"start": 1_700_000_000}, "replaced"),
        ({"user": "eve"}, "replaced"),
        ({"comment": KEEP}, "not_opted_in"),
        ({"state": "COMPLETED"}, "changing"),
    ],
)
async def test_a_change_that_only_slurm_knows_of_withdraws_the_warning(slurm, world, change, code):
    slurm.add(5)
    await world.until("announced")
    world.frozen = True
    slurm.jobs[5] |= change
    await world.until("cancelled")
    assert (slurm.cancels, world.log("cancelled")[0].code) == ([], code)


async def test_replayed_samples_withdraw_a_warning_and_start_none(slurm, world):
    slurm.add(5)
    await world.until("announced")
    world.fields = {"replayed": True}
    await world.run(300)
    assert (len(slurm.warnings), slurm.cancels, world.codes(5)) == (1, [], ["replayed"])
    assert world.fleet.nodes["default/node51"].source == "test"


async def test_users_text_names_no_other_job(slurm, world):
    text = "ArrayJobId=4 ArrayTaskId=1 --user=root; $(id)"
    slurm.add(5, name=text, comment=text)
    await world.until("reclaimed")
    assert slurm.cancels == ["--state=RUNNING 5"]
    for ids in ([], ["--user=root"], ["6_[1-9]"], ["6_"]):
        with pytest.raises(ShellError, match="does not understand"):
            await world.slurm.cancel(*ids)


@pytest.mark.parametrize(
    ("fault", "value", "said"),
    [
        ("unreachable", "It has no address.", "no address"),
        ("mail_error", "The mail server is away.", "is away"),
        ("controller_error", "Unable to contact slurm controller", "Unable to contact"),
        ("operator", False, "AdminLevel=Operator"),
    ],
)
async def test_the_grace_starts_only_with_a_delivered_warning(slurm, world, fault, value, said):
    slurm.add(5)
    before = getattr(slurm, fault)
    setattr(slurm, fault, value)
    await world.run(300)
    assert (slurm.cancels, world.reclaimer.status().announced) == ([], [])
    assert said in world.explain(5).summary
    setattr(slurm, fault, before)
    await world.until("reclaimed")
    assert world.log("reclaimed")[0].at_ms - world.log("announced")[0].at_ms >= 60_000


async def test_a_snooze_withdraws_the_warning_and_outlasts_a_restart(slurm, world):
    slurm.add(5)
    await world.until("announced")
    await world.reclaimer.commands.snooze("vision/SlurmJob/5", 1)
    world.serve(lambda _: slurm, world.store, slurm_partitions=("batch",))
    await world.run(240)
    assert (slurm.cancels, world.codes(5)) == ([], ["snoozed"])
    await world.reclaimer.commands.snooze("vision/SlurmJob/5", 0)
    await world.until("reclaimed")
    with pytest.raises(UserError, match="holds no GPU"):
        await world.reclaimer.commands.snooze("vision/SlurmJob/55", 1)


@pytest.mark.parametrize("dies", ["before", "after", "after, and Slurm forgets the job"])
async def test_a_crash_around_the_cancel_neither_repeats_nor_loses_it(slurm, world, dies):
    slurm.add(5)
    slurm.dies = dies.partition(",")[0]
    with pytest.raises(Killed):
        await world.run(240)
    slurm.dies = ""
    if "forgets" in dies:
        slurm.accounting = f"5|5|CANCELLED by 0|{slurm.jobs.pop(5)['start']}|ada|vision|node51||x\n"
    world.serve(lambda _: slurm, world.store, slurm_partitions=("batch",))
    await world.until("reclaimed")
    await world.run(60)
    assert (slurm.cancels, len(world.log("reclaimed"))) == (["--state=RUNNING 5"], 1)
    assert len(slurm.warnings) == (2 if dies == "before" else 1)
    assert world.reclaimer.status().breaker.reclaimed == 1


async def test_quarantine_too_reports_a_controller_that_is_down(slurm, world):
    slurm.controller_error = "Unable to contact slurm controller"
    with pytest.raises(UserError, match="Unable to contact"):
        await SlurmNodes(world.slurm).read("node51")


async def test_an_scancel_without_effect_is_no_reclaim(slurm, world):
    slurm.add(5)
    slurm.obeys = False
    await world.until("cancelled")
    status = world.reclaimer.status()
    assert (len(slurm.cancels), status.done, status.breaker.reclaimed) == (1, [], 0)


async def test_inform_mode_and_the_backtest_list_the_idle_task(slurm):
    slurm.add(6, array=6), slurm.add(7, array=6), slurm.add(8, group="HetJobId=8 ")
    world = SlurmWorld(slurm)
    world.activity = {"6_60": 0.9}
    world.serve(lambda _: slurm, mode="inform", slurm_accounts=("vision",))
    backtest = Backtest(world.fleet, AlertSettings(), ReclaimSettings(grace_seconds=60))
    world.pipeline.on_tick.append(backtest.tick)
    await world.run(400)
    (would,) = world.reclaimer.dry_run().reclaims
    assert (would.jobs, would.gpus, would.opted_in, would.worked_at_ms) == (("7",), 1, True, None)
    assert 0 < would.cost_usd <= 250 / 3600
    assert [each.jobs for each in backtest.result().reclaims] == [("7",)]
    assert (slurm.warnings, slurm.cancels) == ([], [])
