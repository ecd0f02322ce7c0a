"""Who runs a process, and in which job or pod, from /proc here or over SSH."""

import pwd
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from gpuwarden_common.shell import Shell, ShellError
from gpuwarden_common.text import bounded
from gpuwarden_schemas import Holder

_TIMEOUT_SECONDS = 3
_COMMAND_BYTES = 15  # The kernel cuts a process name to this length.
_DISPLAY_CHECK_SECONDS = 600
_DISPLAY_SERVERS = ("X", "Xorg", "Xorg.bin", "Xwayland", "gnome-shell", "kwin_wayland", "sway")
# These keep a GPU open for as long as the machine is up, and are nobody's waste.
_SERVICES = frozenset(
    name[:_COMMAND_BYTES]
    for name in (
        *_DISPLAY_SERVERS,
        *("gnome-remote-desktop-daemon", "kwin_x11", "plasmashell", "cinnamon", "xfwm4"),
        *("nvidia-cuda-mps-server", "nvidia-cuda-mps-control", "nvidia-persistenced"),
        *("nvidia-powerd", "nvidia-gridd", "nvidia-imex", "nvidia-smi", "nv-fabricmanager"),
        *("nv-hostengine", "dcgm-exporter"),
    )
)
_JOB = re.compile(
    r"/slurm[^/]*/uid_\d+/job_(\d+)(?:/|$)"
    r"|slurmstepd\.scope/(?:job_(\d+)|(?:job_)?(s[0-9A-Z]{13}))(?:/|$)",
    re.MULTILINE,
)
_DESCRIBE = r"""
for pid; do
  [ -r /proc/$pid/status ] || continue
  while read -r key uid rest; do [ "$key" = Uid: ] && break; done </proc/$pid/status
  printf '%s\0%s\0%s\0%s\0' $pid "$(id -nu $uid 2>/dev/null || echo $uid)" \
    "$(cat /proc/$pid/comm)" "$(cat /proc/$pid/cgroup)"
done
"""


class Process(NamedTuple):
    """`job` is a Slurm job's id or its SLUID, or empty."""

    holder: Holder
    job: str
    in_pod: bool


def job_in(cgroups: str) -> str:
    """Return the Slurm job that the text of /proc/PID/cgroup names."""
    match = _JOB.search(cgroups)
    return "".join(match.groups("")) if match else ""


class ProcessTable:
    """Describes a process once, so that it stays the same holder if it renames itself."""

    def __init__(self, shell: Shell, proc: Path = Path("/proc")) -> None:
        self._shell = shell
        self._proc = proc
        self._known: dict[int, Process] = {}
        self._has_display = False
        self._display_check_at = 0.0

    async def describe(self, pids: Collection[int]) -> dict[int, Process]:
        """Leave out those that have ended or are hidden. Over SSH, this may raise ShellError."""
        self._known = {pid: known for pid, known in self._known.items() if pid in pids}
        if new := [pid for pid in pids if pid not in self._known]:
            self._known |= await self._remote(new) if self._shell.host else self._local(new)
        return self._known

    def is_service(self, pid: int) -> bool:
        return pid in self._known and self._known[pid].holder.name in _SERVICES

    async def has_display_server(self) -> bool:
        """Sources list compute processes only, so a display server shows just as used memory."""
        if time.monotonic() >= self._display_check_at:
            script = 'cat "$1"/[0-9]*/comm'
            try:
                done = await self._shell.run(
                    ["sh", "-c", script, "sh", str(self._proc)], _TIMEOUT_SECONDS
                )
            except ShellError:
                return self._has_display
            self._has_display = not set(done.stdout.split("\n")).isdisjoint(_DISPLAY_SERVERS)
            self._display_check_at = time.monotonic() + _DISPLAY_CHECK_SECONDS
        return self._has_display

    def _local(self, pids: list[int]) -> dict[int, Process]:
        found = {}
        for pid in pids:
            try:
                status, command, cgroups = (
                    (self._proc / str(pid) / name).read_text(errors="replace")
                    for name in ("status", "comm", "cgroup")
                )
            except OSError:
                continue
            uid = re.search(r"^Uid:\s+(\d+)", status, re.MULTILINE)
            found[pid] = _process(pid, _user(int(uid[1])) if uid else "", command, cgroups)
        return found

    async def _remote(self, pids: list[int]) -> dict[int, Process]:
        command = ["sh", "-c", _DESCRIBE, "sh", *map(str, pids)]
        cells = (await self._shell.run(command, _TIMEOUT_SECONDS)).stdout.split("\0")
        rows = (cells[at : at + 4] for at in range(0, len(cells) - 4, 4))
        return {
            int(pid): _process(int(pid), user, name, cgroups)
            for pid, user, name, cgroups in rows
            if pid.isdecimal() and cgroups
        }


def _process(pid: int, user: str, command: str, cgroups: str) -> Process:
    name = bounded(command.rstrip("\n")) or "?"
    holder = Holder(kind="process", name=name, uid=str(pid), user=bounded(user))
    return Process(holder, job_in(cgroups), "kubepods" in cgroups)


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
