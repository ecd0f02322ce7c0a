"""Runs programs on another node, over SSH."""

import asyncio
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import (
    Child,
    Completed,
    NodeUnreachable,
    Shell,
    ShellError,
    execute,
    not_found,
)

_SSH_OPTIONS: Final = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    # What the user set up for interactive logins has no place in these sessions.
    "RequestTTY=no",
    "RemoteCommand=none",
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no"),
    *("PermitLocalCommand=no", "ControlPersist=no"),
)
_HOST: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*")
_USER: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*")
_STARTED: Final = "gpuwarden-started"
_SSH_FAILED: Final = 255
_NOT_FOUND: Final = 127

# The script goes to `sh` on standard input, so the login shell (csh, fish) never parses it. The
# first word printed tells the command's output from a profile's chatter. Standard input then stays
# open as a lifeline: when it closes, for whatever reason, the command is killed. Status 255 becomes
# 254, because 255 has to mean that ssh itself failed.
_SCRIPT: Final = """{{
command -v {program} >/dev/null || exit 127
echo; echo {started}; exec 3<&0
LC_ALL=C {command} </dev/null 3<&- & child=$!
{{ read -r line <&3; kill -9 $child; }} >/dev/null 2>&1 & watcher=$!
wait $child; status=$?; kill $watcher 2>/dev/null
[ $status = 255 ] && status=254; exit $status
}}
"""


class SshShell(Shell):
    """Runs commands on another node, with the system's ssh and the user's own configuration.

    All commands share one connection, which is made on first use and again after it is lost.
    `config_file` takes the place of ~/.ssh/config.
    """

    def __init__(self, host: str, user: str = "", config_file: str = "") -> None:
        super().__init__()
        if not _HOST.fullmatch(host):
            raise UserError(f"{host!r} is not a node name. Use letters, digits and . _ - only.")
        if user and not _USER.fullmatch(user):
            raise UserError(f"{user!r} is not a user name. Use letters, digits and . _ - @ only.")
        self.host = host
        self._arguments = [
            *(["-F", config_file] if config_file else []),
            *(["-l", user] if user else []),
            *(f"-o{option}" for option in _SSH_OPTIONS),
        ]
        self._folder = ""
        self._connection: asyncio.Task[Child] | None = None

    async def close(self) -> None:
        if self._connection:
            self._connection.cancel()
            await asyncio.gather(self._connection, return_exceptions=True)
            self._connection = None
        await super().close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = ""

    async def _spawn(self, command: Sequence[str]) -> Child:
        if self._connection is None or (self._connection.done() and not self._connected()):
            self._connection = asyncio.create_task(self._connect())
            self._connection.add_done_callback(lambda task: task.cancelled() or task.exception())
        # A slow login outlives the command that asked for it, and serves the next one.
        await asyncio.shield(self._connection)
        script = _SCRIPT.format(
            program=shlex.quote(command[0]), command=shlex.join(command), started=_STARTED
        )
        return await self._session(script, command[0], "ControlMaster=no")

    def _connected(self) -> bool:
        task = self._connection
        if task is None or not task.done() or task.cancelled() or task.exception():
            return False
        return task.result().running

    async def _connect(self) -> Child:
        """The master is our own child with an idle `sh`, so it ends even if we are killed."""
        shutil.rmtree(self._folder, ignore_errors=True)
        # A socket's path has about 100 bytes, and ssh expands some characters in it.
        plain = re.fullmatch(r"[\w/.-]{1,50}", tempfile.gettempdir())
        try:
            self._folder = tempfile.mkdtemp(prefix="gpuwarden-", dir=None if plain else "/tmp")
            async with asyncio.timeout(60):
                return await self._session(f"echo; echo {_STARTED}\n", "sh", "ControlMaster=yes")
        except TimeoutError:
            raise _unreachable(self.host, "the login did not finish") from None
        except OSError as error:
            raise ShellError(f"Cannot make a folder for ssh: {error}. Set TMPDIR.") from None

    async def _session(self, script: str, program: str, role: str) -> Child:
        control = f"-oControlPath={self._folder}/ssh"
        command = ["ssh", *self._arguments, f"-o{role}", control, "--", str(self.host), "sh"]
        child = _RemoteChild(await execute(command, asyncio.subprocess.PIPE, {}), self.host)
        self._children.add(child)
        try:
            child.send(script)
            await child.stdout.readuntil(f"\n{_STARTED}\n".encode())
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            child.stop()
            done = await child.finish()
            if done.status == _NOT_FOUND:
                raise not_found(program) from None
            raise _unreachable(self.host, done.stderr) from None
        except BaseException:
            child.kill()
            raise
        return child

    def _timed_out(self, program: str, seconds: float) -> ShellError:
        if self._connected():
            return super()._timed_out(program, seconds)
        return _unreachable(self.host, f"no login in {seconds:g} s")


class _RemoteChild(Child):
    def __init__(self, process: asyncio.subprocess.Process, host: str | None) -> None:
        super().__init__(process)
        assert process.stdin
        self._lifeline = process.stdin
        self._host = host

    def send(self, script: str) -> None:
        # If ssh has gone already, its status will say why.
        with suppress(RuntimeError, OSError):
            self._lifeline.write(script.encode())

    async def finish(self) -> Completed:
        done = await super().finish()
        if done.status == _SSH_FAILED:
            raise _unreachable(self._host, done.stderr)
        return done

    def stop(self) -> None:
        """ssh runs as long as the remote program does, so it represents that program."""
        self._lifeline.close()


def _unreachable(host: str | None, stderr: str) -> NodeUnreachable:
    # A login banner may come first.
    cause = stderr.strip().rpartition("\n")[2][:300].rstrip(".") or "the connection ended"
    if "Host key verification failed" in stderr:
        return NodeUnreachable(
            f"The host key of {host} is unknown or has changed. "
            "Check the key, then put it in known_hosts."
        )
    return NodeUnreachable(
        f"Cannot reach {host} over SSH: {cause}. `ssh {host} true` must work with no prompt."
    )
