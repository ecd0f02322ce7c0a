import os
import shutil
from pathlib import Path

import pytest

from gpuwarden_agent.holders.allocations import AllocationTracker
from gpuwarden_agent.holders.finder import HolderFinder
from gpuwarden_agent.holders.jobs import JobHolders
from gpuwarden_agent.holders.labels import LabelHolders
from gpuwarden_agent.holders.pods import PodHolders
from gpuwarden_agent.holders.processes import ProcessTable
from gpuwarden_common.shell import LocalShell
from gpuwarden_schemas import KafkaSettings
from tests.support.pod_resources import PodResources

_COMMANDS = {
    "scontrol": """
[ -e down ] && { echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1; }
[ -z "$5" ] && exec cat $4s.txt
awk -v RS= -v ORS='\\n\\n' -v name=$5 '$1 ~ "=" name "$" { print; n++ } END { exit !n }' $4s.txt &&
  exit
[ $4 = node ] && echo "Node $5 not found" || echo 'error: Invalid job id specified' >&2
exit 1
""",
    "squeue": """awk -v RS= '/JobState=RUNNING/ { print substr($1, 7) }' jobs.txt""",
    "sacct": "cat sacct.txt",
}


class RecordedSlurm:
    """Commands that print what Slurm 22.05 printed on the cluster of live_slurm.py."""

    def __init__(self, folder):
        self.folder = shutil.copytree(Path(__file__).with_name("slurm-22.05"), folder)
        for name, script in _COMMANDS.items():
            (folder / name).write_text(
                f'#!/bin/sh\ncd {folder}; echo {name} "$@" >>calls\n{script}'
            )
            (folder / name).chmod(0o755)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / "next").write_text(text.replace(old, new))
        (self.folder / "next").replace(self.folder / name)


class Proc:
    """A /proc of made-up processes."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, pid, command="python", cgroup="0::/user.slice", uid=0):
        (folder := self.folder / str(pid)).mkdir(parents=True, exist_ok=True)
        (folder / "comm").write_text(f"{command[:15]}\n")
        (folder / "cgroup").write_text(f"{cgroup}\n")
        (folder / "status").write_text(f"Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")


@pytest.fixture
def settings(kafka, topic_prefix):
    return KafkaSettings(bootstrap=kafka.bootstrap, prefix=topic_prefix)


@pytest.fixture
def kubelet():
    with PodResources() as server:
        yield server


@pytest.fixture
def proc(tmp_path):
    return Proc(tmp_path / "proc")


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    recorded = RecordedSlurm(tmp_path / "slurm")
    monkeypatch.setenv("PATH", f"{recorded.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    return recorded


@pytest.fixture
async def finder(tmp_path, proc):
    shell, made = LocalShell(), []

    def make(node="n1", socket=tmp_path / "absent", poll_seconds=0, label_patience=3600):
        jobs = JobHolders(AllocationTracker(node, shell, poll_seconds, wait_seconds=120))
        labels, processes = LabelHolders(label_patience), ProcessTable(shell, proc.folder)
        made.append(HolderFinder(PodHolders(str(socket)), jobs, labels, processes))
        return made[-1]

    yield make
    for each in made:
        await each.close()
    await shell.close()
