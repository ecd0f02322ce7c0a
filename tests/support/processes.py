"""Child processes that cannot outlive the tests, and ways to wait for them.

with Daemon("serve", "--kafka", kafka.bootstrap) as server:  # Or the `daemon` fixture.
    eventually(lambda: "gpuwarden_devices" in server.get("/metrics").text)
    server.kill()  # SIGKILL; pause() and resume() freeze it instead.
    server.start().wait_ready()
    assert server.stop() == 0, server.log

with Process([program("kcat"), ...]) as other: ...
assert run_cli("demo", "--json").returncode == 0
"""

import asyncio
import inspect
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from tests.support import loopback

T = TypeVar("T")

GPUWARDEN = str(Path(sys.executable).with_name("gpuwarden"))

# Linux sends the parent-death signal when the *thread* that forked ends, so one lasting thread
# starts every child.
_SPAWNER = ThreadPoolExecutor(1, thread_name_prefix="spawner")
_DIE_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL", "--"] if shutil.which("setpriv") else []

_port_claims: list[socket.socket] = []


def free_port() -> int:
    """Return a loopback TCP port that stays ours, even while its server is down for a restart.

    It lies below the range that outgoing connections draw from, and holding the UDP port of the
    same number keeps other test processes from choosing it.
    """
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _port_claims.append(claim)
            return port


def eventually(check: Callable[[], T], timeout: float = 30, interval: float = 0.1) -> T:
    """Return the first truthy result of `check`. AssertionError and OSError mean "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := check():
                return last
        except (AssertionError, OSError) as error:
            last = error
        _give_up_after(deadline, timeout, last)
        time.sleep(interval)


async def eventually_async(
    check: Callable[[], T | Awaitable[T]], timeout: float = 30, interval: float = 0.1
) -> T:
    """Like `eventually`, but lets the event loop run. `check` may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = check()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except (AssertionError, OSError) as error:
            last = error
        _give_up_after(deadline, timeout, last)
        await asyncio.sleep(interval)


def _give_up_after(deadline: float, timeout: float, last: object) -> None:
    if time.monotonic() > deadline:
        cause = last if isinstance(last, Exception) else None
        raise AssertionError(f"Not true within {timeout} s; the last result: {last!r}") from cause


class Process:
    """A program that can be started, signalled and started again. `log` is its latest run's."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self.env = dict(env or {})
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> Self:
        assert not self.running, f"{self} is already running"
        descriptor, path = tempfile.mkstemp(prefix="gpuwarden-test-", suffix=".log")
        os.close(descriptor)
        self._log = Path(path).open("rb", buffering=0)  # noqa: SIM115
        with Path(path).open("ab") as output:
            Path(path).unlink()
            self._child = _SPAWNER.submit(
                subprocess.Popen,
                [*_DIE_WITH_PARENT, *self.command],
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ).result()
        return self

    @property
    def pid(self) -> int:
        assert self._child, f"{self} was never started"
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        if self._child is None:
            return ""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_until(self, check: Callable[[], T], timeout: float = 120) -> T:
        """Like `eventually`, but fails at once if the program exits, and shows its log."""

        def check_while_running() -> T:
            if not self.running:
                raise RuntimeError(f"{self} exited with {self.wait()}:\n{self.log[-6000:]}")
            return check()

        try:
            return eventually(check_while_running, timeout)
        except AssertionError as error:
            error.add_note(f"Log of {self}:\n{self.log[-6000:]}")
            raise

    def wait(self, timeout: float = 60) -> int:
        """Return the exit status."""
        assert self._child, f"{self} was never started"
        return self._child.wait(timeout)

    def stop(self, timeout: float = 60) -> int:
        """Send SIGTERM and return the exit status. Kill the program and fail if it stays."""
        self.signal_stop()
        try:
            return self.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"{self} ignored SIGTERM:\n{self.log[-6000:]}") from None

    def signal_stop(self) -> None:
        """Send SIGTERM without waiting."""
        self._signal(signal.SIGTERM)
        self.resume()

    def kill(self) -> None:
        """Send SIGKILL to the program and its own children."""
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        if self._child:
            self._child.send_signal(number)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def __str__(self) -> str:
        return " ".join([Path(self.command[0]).name, *self.command[1:3]])


class Daemon(Process):
    """`gpuwarden ARGS --listen 127.0.0.1:PORT`, from the environment that runs the tests."""

    def __init__(self, *args: object, env: Mapping[str, str] | None = None) -> None:
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        super().__init__([GPUWARDEN, *args, "--listen", self.address], env)

    def wait_ready(self, timeout: float = 120) -> Self:
        self.wait_until(lambda: self.get("/readyz").status == 200, timeout)
        return self

    def get(self, path: str) -> loopback.Response:
        return loopback.request("GET", self.url + path)

    def __enter__(self) -> Self:
        try:
            return self.start().wait_ready()
        except BaseException:
            self.kill()
            raise


def run_cli(
    *args: object,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    cwd: Path | None = None,
    timeout: float = 120,
) -> subprocess.CompletedProcess[str]:
    """Run `gpuwarden ARGS` to its end, without colour or line wrapping."""
    return subprocess.run(
        [*_DIE_WITH_PARENT, GPUWARDEN, *map(str, args)],
        env={**os.environ, "NO_COLOR": "1", "COLUMNS": "200", **(env or {})},
        input=stdin,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
