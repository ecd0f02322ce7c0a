"""Calls Slurm through its own commands, on this node or another."""

import re
import subprocess
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import Shell, ShellError
from gpuwarden_common.slurm import records
from gpuwarden_common.slurm.records import SlurmJob, SlurmNode

_TIMEOUT_SECONDS = 60
_NO_SUCH = ("Invalid job id", " not found")
_NOT_FOUND = 127
_EXACT_ID = re.compile(r"[0-9]+(_[0-9]+)?")
_ENDED_STATES = "CD,F,CA,OOM,TO,NF,PR,BF,DL"

# With no configuration, scontrol would search DNS for a controller.
_IS_CONFIGURED = """
path=$(command -v scontrol) || exit 1
[ -n "$SLURM_CONF$SLURM_CONF_SERVER" ] && exit 0
for folder in /etc/slurm /etc/slurm-llnl /run/slurm/conf "${path%/*}/../etc"; do
  [ -e "$folder/slurm.conf" ] && exit 0
done
exit 1
"""
_HAS_LEVEL = """
[ "$(id -u)" = 0 ] && exit 0
scontrol show config | grep -q "^SlurmUser *= .*($(id -u))" && exit 0
sacctmgr --noheader --parsable2 show user "$(id -un)" format=AdminLevel | grep -Eq "$1"
"""
_LIST_CGROUPS = """
cd /sys/fs/cgroup || exit 0
printf '%s\\n' system.slice/*slurmstepd.scope/job_* freezer/slurm*/uid_*/job_*
"""

T = TypeVar("T")


async def for_user(call: Awaitable[T]) -> T:
    """Turn a call's ShellError into a UserError, which the server logs or answers with."""
    try:
        return await call
    except ShellError as error:
        raise UserError(str(error)) from error


def is_configured_here() -> bool:
    return subprocess.run(["/bin/sh", "-c", _IS_CONFIGURED], check=False).returncode == 0


class Slurm:
    """Every method may raise ShellError. `before_change` may raise to prevent a change."""

    def __init__(
        self, shell: Shell, before_change: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._shell = shell
        self._before_change = before_change

    async def is_configured(self) -> bool:
        return (await self._shell.run(["sh", "-c", _IS_CONFIGURED], _TIMEOUT_SECONDS)).status == 0

    async def is_administrator(self) -> bool:
        return await self._has_level("Admin")

    async def is_operator(self) -> bool:
        """Whether this user may cancel other users' jobs."""
        return await self._has_level("Admin|Operator")

    async def nodes(self, *name: str) -> list[SlurmNode]:
        return list(records.parse_nodes(await self._show("node", *name)))

    async def jobs(self, *id: str) -> list[SlurmJob]:
        return list(records.parse_jobs(await self._show("job", *id)))

    async def job_ids_on(self, node: str) -> list[str]:
        """This makes the controller send its whole queue, so it is the last resort."""
        options = ["--all", "--noheader", "--states=R,S,ST,CF", "--format=%A"]
        return (await self._run("squeue", *options, f"--nodelist={node}")).split()

    async def job_ids_in_cgroups(self) -> list[str]:
        """This asks the node's own kernel, and misses jobs that have started no step."""
        done = await self._shell.run(["sh", "-c", _LIST_CGROUPS], _TIMEOUT_SECONDS)
        ids = (path.rpartition("/job_")[2] for path in done.stdout.split())
        return [id for id in ids if id.isdecimal()]

    async def ended_jobs(self, within_seconds: float) -> list[SlurmJob]:
        text = await self._run(
            *("sacct", "--allusers", "--allocations", "--noheader", "--parsable2"),
            f"--starttime=now-{round(within_seconds)}",
            "--endtime=now",
            f"--state={_ENDED_STATES}",
            f"--format={records.SACCT_FIELDS}",
        )
        return list(records.parse_accounting(text))

    async def update_node(self, name: str, *settings: str) -> None:
        """Change a node. This needs Slurm's administrator rights."""
        await self._change("scontrol", "update", f"NodeName={name}", *settings)

    async def cancel(self, *exact_ids: str) -> None:
        """Cancel those of these jobs that are running. Success does not show that any was."""
        # With a filter and no id, scancel would cancel every job that the filter matches.
        if not exact_ids or not all(map(_EXACT_ID.fullmatch, exact_ids)):
            raise ShellError("Slurm gave a job id that gpuwarden does not understand.")
        await self._change("scancel", "--state=RUNNING", *exact_ids)

    async def _change(self, *command: str) -> None:
        if self._before_change:
            await self._before_change()
        await self._run(*command)

    async def _has_level(self, pattern: str) -> bool:
        done = await self._shell.run(["sh", "-c", _HAS_LEVEL, "sh", pattern], _TIMEOUT_SECONDS)
        return done.status == 0

    async def _show(self, *what: str) -> str:
        return await self._run("scontrol", "--all", "--details", "show", *what)

    async def _run(self, program: str, *arguments: str) -> str:
        # Slurm's own format is local time with no zone.
        command = ["env", "SLURM_TIME_FORMAT=%s", program, *arguments]
        done = await self._shell.run(command, _TIMEOUT_SECONDS)
        if done.status == 0:
            return done.stdout
        if done.status == _NOT_FOUND:
            raise ShellError(f"{program} is not on PATH. Add the folder of Slurm's commands.")
        if "show" in arguments and done.error_text.removesuffix(" specified").endswith(_NO_SUCH):
            return ""
        raise ShellError(f"{program} failed: {done.error_text}. Run it by hand as this user.")
