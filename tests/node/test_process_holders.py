import pytest

from gpuwarden_agent.holders.processes import job_in
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_schemas import Holder, NodeSample
from gpuwarden_stream.engine.settings import Rules
from tests.node.helpers import names, reading


async def test_a_process_keeps_its_first_name_until_it_ends(finder, proc):
    proc.add(7, "python")
    proc.add(8, "julia", uid=54321)
    holders, node = finder(), reading(3, pids={7: 0, 8: 1})
    first = await holders.with_holders(node)
    assert [gpu.holders for gpu in first] == [
        (Holder(kind="process", name="python", uid="7", user="root"),),
        (Holder(kind="process", name="julia", uid="8", user="54321"),),
        (),
    ]
    proc.add(7, "ray::Trainer")
    assert await holders.with_holders(node) == first
    assert names(await holders.with_holders(reading(3))) == ["", "", ""]


@pytest.mark.parametrize(
    ("command", "on_gpu", "verdict"),
    [
        ("Xorg", False, "free"),
        ("nvidia-cuda-mps-server", True, "free"),
        ("bash", False, "warming"),  # Then the memory is that of someone we cannot see.
        ("python", True, "warming"),
    ],
)
async def test_a_display_server_or_daemon_holds_nothing(finder, proc, command, on_gpu, verdict):
    proc.add(7, command)
    node = reading(1, pids={7: 0} if on_gpu else {}, memory_used_mib=600, engine_ratio=0)
    gpus = await finder().with_holders(node)
    pipeline = Pipeline(Rules())
    pipeline.feed(
        NodeSample(cluster="c", node="n", at_ms=1000, interval_ms=1000, source="nvml", gpus=gpus)
    )
    pipeline.finish()
    assert [device.verdict for device in pipeline.fleet.nodes["c/n"].devices] == [verdict]


async def test_a_gpu_or_source_that_lists_no_processes_is_not_free(finder):
    node = reading(2)
    node.gpus[1].process_count = None
    assert names(await finder().with_holders(node)) == ["", None]
    node.processes = None
    assert names(await finder().with_holders(node)) == [None, None]


@pytest.mark.parametrize(
    ("cgroups", "job"),
    [
        ("4:memory:/\n3:freezer:/slurm/uid_1000/job_42/step_0\n", "42"),
        ("3:devices:/slurm_node51/uid_0/job_42\n0::/", "42"),
        ("0::/system.slice/slurmstepd.scope/job_42/step_batch/user/task_0\n", "42"),
        ("0::/system.slice/node51_slurmstepd.scope/job_42/step_extern/user/task_special", "42"),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_1", "sEKNKTV3WPV500"),
        ("0::/system.slice/slurmstepd.scope/system", ""),
        ("0::/user.slice/job_42/step_0", ""),
    ],
)
def test_every_cgroup_layout_names_its_job(cgroups, job):
    assert job_in(cgroups) == job
