"""Runs programs on a node. `LocalShell` is this one, and `ssh.SshShell` another.

A command is a list of words that no shell reinterprets. For a script, run `sh -c SCRIPT`.
"""

import asyncio
import os
import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from gpuwarden_common.errors import SourceUnavailable

_OUTPUT_BYTES_MAX: Final = 64 << 20
_ERROR_BYTES_KEPT: Final = 4096
_EXIT_WAIT_SECONDS: Final = 1


class ShellError(SourceUnavailable):
    """A command gave no result. A command that merely exits nonzero is not an error."""


class ProgramNotFound(ShellError):
    """The node has no such program."""


class CommandTimedOut(ShellError):
    """The command did not end in time, or its last run still has not."""


class NodeUnreachable(ShellError):
    """SSH could not connect, or lost its connection."""


@dataclass(frozen=True)
class Completed:
    status: int
    stdout: str
    stderr: str

    @property
    def error_text(self) -> str:
        """The program's error message, on one line."""
        words = (self.stderr.strip() or self.stdout).split()
        return " ".join(words)[:300].rstrip(".") or f"exit status {self.status}"


class Child:
    """A running program. Its standard error is drained, so that it can never block on it."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stderr
        self.process = process
        self.stdout = process.stdout
        self._stderr = asyncio.create_task(_tail(process.stderr))

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    async def finish(self) -> Completed:
        """Read the rest of the output, and wait for the end."""
        output = bytearray()
        while chunk := await self.stdout.read(1 << 16):
            output += chunk
            if len(output) > _OUTPUT_BYTES_MAX:
                raise ShellError("A command wrote more than 64 MiB. Run it by hand to see why.")
        stderr = await asyncio.shield(self._stderr)
        return Completed(await self.process.wait(), output.decode(errors="replace"), stderr)

    def stop(self) -> None:
        """Start ending the program. One that is stuck inside the driver may stay `running`."""
        self.kill()

    def kill(self) -> None:
        if self.running:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)


class Shell(ABC):
    """A place to run commands. `host` is None on this machine."""

    host: str | None = None

    def __init__(self) -> None:
        self._children: set[Child] = set()
        self._abandoned: dict[tuple[str, ...], Child] = {}

    async def run(self, command: Sequence[str], timeout_seconds: float) -> Completed:
        """Run a command to its end, or raise ShellError."""
        child = None
        try:
            async with asyncio.timeout(timeout_seconds):
                child = await self.start(command)
                return await child.finish()
        except TimeoutError:
            raise self._timed_out(command[0], timeout_seconds) from None
        finally:
            if child:
                self.abandon(command, child)

    async def start(self, command: Sequence[str]) -> Child:
        """Start a long-running command, or raise ShellError. End it with `abandon`."""
        self._children = {child for child in self._children if child.running}
        self._abandoned = {key: child for key, child in self._abandoned.items() if child.running}
        if earlier := self._abandoned.get(tuple(command)):
            # A process stuck in the GPU driver survives SIGKILL, and so would each successor.
            await _wait_for_exit([earlier])
            if earlier.running:
                raise CommandTimedOut(
                    f"An earlier {command[0]} is stuck and cannot be ended. "
                    "Look in the node's kernel log for a driver fault."
                )
        child = await self._spawn(command)
        self._children.add(child)
        return child

    def abandon(self, command: Sequence[str], child: Child) -> None:
        """End a child. The same command will not start again until it has gone."""
        if child.running:
            child.stop()
            self._abandoned[tuple(command)] = child

    async def close(self) -> None:
        """End every program that this shell started."""
        for child in self._children:
            child.kill()
        await _wait_for_exit(list(self._children))
        self._children.clear()

    def _timed_out(self, program: str, seconds: float) -> ShellError:
        return CommandTimedOut(
            f"{program} gave no answer in {seconds:g} s. Run it by hand to see what it waits for."
        )

    @abstractmethod
    async def _spawn(self, command: Sequence[str]) -> Child: ...


class LocalShell(Shell):
    """Runs commands on this machine."""

    async def _spawn(self, command: Sequence[str]) -> Child:
        return Child(await execute(command, asyncio.subprocess.DEVNULL, {"LC_ALL": "C"}))


async def execute(
    command: Sequence[str], stdin: int, environment: dict[str, str]
) -> asyncio.subprocess.Process:
    # Checking first saves a fork for each program that the node does not have.
    if not (path := shutil.which(command[0])):
        raise not_found(command[0])
    try:
        return await asyncio.create_subprocess_exec(
            path,
            *command[1:],
            stdin=stdin,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,
        )
    except OSError as error:
        raise ShellError(f"Cannot start {path}: {error.strerror}. Run it by hand.") from None


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while chunk := await stream.read(1 << 16):
        kept = (kept + chunk)[-_ERROR_BYTES_KEPT:]
    return kept.decode(errors="replace")


async def _wait_for_exit(children: list[Child]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_WAIT_SECONDS):
            for child in children:
                await child.process.wait()


def not_found(program: str) -> ProgramNotFound:
    return ProgramNotFound(f"{program} is not on PATH. Install it, or add its folder to PATH.")
