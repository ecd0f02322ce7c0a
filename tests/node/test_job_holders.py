"""On node52, job 5 has IDX 0, and the array's tasks 7 and 6 have 1 and 2."""

from gpuwarden_schemas import Holder
from tests.node.helpers import names, reading


def cgroup(job):
    return f"0::/system.slice/slurmstepd.scope/{job}/step_0/user/task_0"


async def test_a_job_that_runs_nothing_holds_its_gpus(slurm, finder):
    gpus = await finder("node52").with_holders(reading())
    assert names(gpus) == ["5", "7", "6", ""]
    name = "train llama UserId=eve(7)"
    assert gpus[0].holders == (
        Holder(kind="job", name="5", namespace="vision", user="root", job_name=name),
    )
    assert names(await finder("node51").with_holders(reading())) == ["5", "8", "10", ""]


async def test_a_job_is_one_holder_through_processes_and_a_new_name(slurm, finder, proc):
    holders = finder("node52")
    before = await holders.with_holders(reading())
    proc.add(70, cgroup=cgroup("job_5"))
    proc.add(71, "started-by-docker")
    proc.add(72, "intruder")
    slurm.edit("jobs.txt", "train llama", "renamed")
    after = await holders.with_holders(reading(pids={70: 0, 71: 0, 72: 3}))
    assert after[0].holders == before[0].holders
    assert names(after) == ["5", "7", "6", "intruder"]


async def test_a_sluid_finds_its_job(slurm, finder, proc):
    slurm.edit("jobs.txt", "Priority=4294901755", "SLUID=sEKNKTV3WPV500 Priority=1")
    proc.add(70, cgroup=cgroup("sEKNKTV3WPV500"))
    assert names(await finder("node52").with_holders(reading(pids={70: 0}))) == ["5", "7", "6", ""]


async def test_two_possible_numberings_leave_doubt_until_a_process_decides(slurm, finder, proc):
    holders, minors = finder("node52"), [3, 1, 2, 0]
    assert names(await holders.with_holders(reading(minors=minors))) == [None, "7", "6", None]
    proc.add(70, cgroup=cgroup("job_5"))
    with_process = reading(minors=minors, pids={70: 3})
    assert names(await holders.with_holders(with_process)) == ["", "7", "6", "5"]
    assert names(await holders.with_holders(reading(minors=minors))) == ["", "7", "6", "5"]


async def test_numbers_are_not_trusted_when_a_gpu_is_missing(slurm, finder, proc):
    proc.add(70, cgroup=cgroup("job_5"))
    gpus = await finder("node52").with_holders(reading(3, pids={70: 0}))
    assert names(gpus) == ["5", None, None]


async def test_an_ended_job_lets_go(slurm, finder):
    holders = finder("node52")
    await holders.with_holders(reading())
    slurm.edit("jobs.txt", "JobState=RUNNING", "JobState=COMPLETED")
    slurm.edit("nodes.txt", "gpu:t4:3(IDX:0-2)", "gpu:t4:0(IDX:N/A)")
    assert names(await holders.with_holders(reading())) == [""] * 4


async def test_gpus_of_hidden_jobs_do_not_look_free(slurm, finder):
    (slurm.folder / "jobs.txt").write_text("")
    holders = finder("node52")
    assert names(await holders.with_holders(reading())) == [None, None, None, ""]
    assert "PrivateData" in holders.problems[0]


async def test_holders_are_unavailable_while_the_controller_is_away(slurm, finder, caplog):
    holders = finder("node52")
    (slurm.folder / "down").touch()
    for _ in range(3):
        assert names(await holders.with_holders(reading())) == [None] * 4
    assert caplog.text.count("Unable to contact") == 1
    (slurm.folder / "down").unlink()
    assert names(await holders.with_holders(reading())) == ["5", "7", "6", ""]


async def test_samples_of_a_steady_node_ask_the_controller_nothing(slurm, finder):
    holders = finder("node52", poll_seconds=3600)
    await holders.with_holders(reading())
    calls = slurm.calls
    for _ in range(20):
        await holders.with_holders(reading())
    assert slurm.calls == calls


async def test_known_jobs_never_need_the_whole_queue_again(slurm, finder):
    holders = finder("node52")
    for _ in range(3):
        await holders.with_holders(reading())
    assert sum(call.startswith("squeue") for call in slurm.calls) == 1


async def test_a_node_that_slurm_does_not_know_still_names_running_jobs(slurm, finder, proc):
    proc.add(70, cgroup=cgroup("job_99"))
    holders = finder("login1")
    gpus = await holders.with_holders(reading(2, pids={70: 0}))
    assert [gpu.holders for gpu in gpus] == [(Holder(kind="job", name="99", user="root"),), ()]
    assert "set agent.node" in holders.problems[0]
