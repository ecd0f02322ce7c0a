from pathlib import Path

from gpuwarden_common.slurm.records import parse_accounting, parse_jobs

JOBS = Path(__file__).with_name("slurm-22.05") / "jobs.txt"


def test_a_task_of_an_array_has_the_id_that_squeue_shows():
    uids = {job.id: job.holder.uid for job in parse_jobs(JOBS.read_text())}
    assert {id_: uid for id_, uid in uids.items() if uid} == {"7": "6_7", "6": "6_8"}


def test_accounting_gives_a_task_the_same_id():
    rest = "FAILED|2026-03-01T10:00:00|ana|lab|n1|gres/gpu=1|sweep"
    jobs = parse_accounting(f"7|6_7|{rest}\n9|9|{rest}\n11|10+1|{rest}\n")
    assert [job.holder.uid for job in jobs] == ["6_7", "", ""]
