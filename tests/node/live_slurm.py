"""Real Slurm with accounting: two nodes whose GPUs are plain files. It needs root.

Slurm's daemons cannot be bound to one address, so they get a network namespace that has only
loopback. A process namespace ends the jobs along with them. `bin` holds the client commands.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import Process
from tests.support.programs import program

_SLURM_CONF = """ClusterName=lab
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge.sock
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
MailProg=/bin/true
GresTypes=gpu,shard
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={0}/munge.sock
AccountingStorageTRES=gres/gpu
NodeName=DEFAULT CPUs=16
NodeName=node51 NodeAddr=127.0.0.1 Port=7051 Gres=gpu:a100:4,shard:8 Features=ib,big
NodeName=node52 NodeAddr=127.0.0.1 Port=7052 Gres=gpu:t4:4
NodeName=node53 NodeAddr=127.0.0.1 Port=7053 Gres=gpu:t4:4 State=DOWN Reason=repair
NodeName=cpu1 NodeAddr=127.0.0.1 Port=7001
PartitionName=batch Nodes=ALL Default=YES
PartitionName=fast Nodes=node51
"""
_GRES_CONF = """NodeName=node51 Name=gpu Type=a100 File={0}/nvidia[0-3]
NodeName=node51 Name=shard Count=8
NodeName=node[52-53] Name=gpu Type=t4 File={0}/nvidia[0-3]
"""
_SLURMDBD_CONF = """DbdHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge.sock
PidFile={0}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_START = """cd {0}; ip link set lo up
# Without a second address, getaddrinfo calls IPv4 unconfigured.
ip address add 127.0.0.2/8 dev lo
{munged} -F -f --socket={0}/munge.sock --key-file={0}/munge.key --pid-file={0}/munge.pid \
  --seed-file={0}/munge.seed &
mariadb-install-db --no-defaults --datadir={0}/db --user=root >/dev/null
{mariadbd} --no-defaults --datadir={0}/db --user=root --socket={0}/db.sock --skip-grant-tables &
until [ -S db.sock ]; do sleep 0.2; done
{slurmdbd} -D &
until sacctmgr show cluster >/dev/null; do sleep 0.5; done
sacctmgr -i add cluster lab; sacctmgr -i add account vision
sacctmgr -i add user root account=vision
{slurmctld} -D &
{slurmd} -D -N node51 &
{slurmd} -D -N node52 &
wait
"""
_DAEMONS = ("munged", "mariadbd", "slurmdbd", "slurmctld", "slurmd")


class LiveSlurm:
    def __enter__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="gpuwarden-slurm-"))
        self.bin = folder / "bin"
        folder.chmod(0o755)
        for name in ("state", "bin", "spool-node51", "spool-node52"):
            (folder / name).mkdir()
        for minor in range(4):
            (folder / f"nvidia{minor}").touch()
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder))
        (folder / "gres.conf").write_text(_GRES_CONF.format(folder))
        (folder / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("slurmdbd.conf", "munge.key"):
            (folder / name).chmod(0o600)
        clients = Path(program("scontrol")).parent
        script = _START.format(folder, **{name: program(name) for name in _DAEMONS})
        apart = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self.daemons = Process([*apart, "sh", "-c", script], {"SLURM_CONF": f"{folder}/slurm.conf"})
        self.daemons.start()
        for name in ("scontrol", "squeue", "sacct", "sbatch", "scancel"):
            (self.bin / name).write_text(
                f"#!/bin/sh\nSLURM_CONF={folder}/slurm.conf "
                f'exec nsenter --target {self.daemons.pid} --net {clients / name} "$@"\n'
            )
            (self.bin / name).chmod(0o755)
        try:
            # No client runs before the namespace exists, or it would call this machine's ports.
            self.daemons.wait_until((folder / "slurmctld.pid").exists)
            self.daemons.wait_until(
                lambda: self.run("scontrol", "show", "node").count("State=IDLE ") == 2
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.daemons.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, name, *arguments):
        command = [self.bin / name, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, *options, script="sleep 3600"):
        options = ("--parsable", "--output=/dev/null", "--account=vision", *options)
        return self.run("sbatch", *options, f"--wrap={script}").strip()
