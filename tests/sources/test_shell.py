"""Running commands here, and through a real sshd."""

import asyncio
import socket

import psutil
import pytest

from gpuwarden_agent.sources.base import GpuProcess
from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import CommandTimedOut, LocalShell, NodeUnreachable, ProgramNotFound
from gpuwarden_common.ssh import SshShell
from tests.sources.waiting import failure, until
from tests.support.processes import eventually_async, free_port


@pytest.fixture(params=["local", "ssh"])
def place(request):
    return request.getfixturevalue("connect")() if request.param == "ssh" else LocalShell()


@pytest.fixture
async def shell(place):
    yield place
    await place.close()


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_words_arrive_as_they_are_and_so_do_the_results(shell):
    words = ["two words", "$HOME", "it's", "a\nb", "!!", "{x}", "*", ""]
    script = 'printf "%s|" "$@"; echo trouble >&2; exit 3'

    done = await shell.run(["sh", "-c", script, "sh", *words], 60)

    assert (done.status, done.stdout) == (3, "".join(f"{word}|" for word in words))
    assert done.stderr.endswith("trouble\n")
    assert (await shell.run(["sh", "-c", "exit 255"], 60)).status in (254, 255)
    with pytest.raises(ProgramNotFound, match="no-such-program is not on PATH"):
        await shell.run(["no-such-program"], 60)


async def test_a_command_that_takes_too_long_is_ended(shell, tmp_path):
    await shell.run(["true"], 60)
    command = ["sh", "-c", f"echo $$ >> {tmp_path}/pids; exec sleep 600"]

    limits = (0.3 * 2**attempt for attempt in range(10))

    async def time_out():
        with pytest.raises(CommandTimedOut):
            await shell.run(command, next(limits))
        return (tmp_path / "pids").read_text().split()

    pids = await eventually_async(time_out)

    await eventually_async(lambda: all(gone(int(pid)) for pid in pids))


async def test_closing_ends_what_still_runs(shell):
    child = await shell.start(["sh", "-c", "echo $$; exec sleep 600"])
    pid = int(await child.stdout.readline())

    await shell.close()

    await eventually_async(lambda: gone(pid))


@pytest.mark.parametrize("name", ["-oPort=1", "-v", "", "a b", "user@node", "node;", "node\n"])
def test_a_node_name_is_only_ever_a_name(name):
    with pytest.raises(UserError, match="not a node name"):
        SshShell(name)


def test_so_is_a_user_name():
    with pytest.raises(UserError, match="not a user name"):
        SshShell("node51", user="-v")


async def test_commands_share_one_login_which_is_made_again_when_lost(sshd, connect):
    shell = connect()
    await asyncio.gather(*(shell.run(["true"], 60) for _ in range(4)))
    await shell.run(["true"], 60)
    assert sshd.logins == 1

    for session in psutil.Process(sshd.pid).children(recursive=True):
        if session.name().startswith("sshd"):
            session.kill()

    async def runs_again():
        try:
            return await shell.run(["echo", "back"], 60)
        except NodeUnreachable:
            return None

    assert (await eventually_async(runs_again)).stdout == "back\n"
    assert sshd.logins >= 2


@pytest.mark.parametrize("known", ["unknown", "changed"])
async def test_host_keys_are_checked_whatever_the_configuration_says(sshd, connect, known):
    other = f"stand-in {(sshd.folder / 'user.pub').read_text()}"
    sshd.known_hosts.write_text(other if known == "changed" else "")
    sshd.config.write_text(f"StrictHostKeyChecking no\n{sshd.config.read_text()}")

    with pytest.raises(NodeUnreachable, match="host key of node51 is unknown or has changed"):
        await connect().run(["true"], 60)

    assert sshd.logins == 0


async def test_a_refused_key_is_an_error_and_no_prompt(sshd, connect):
    (sshd.folder / "user.pub").write_text("")
    with pytest.raises(NodeUnreachable, match="Permission denied"):
        await connect().run(["true"], 60)


async def test_a_remote_node_falls_back_from_dcgmi_to_nvidia_smi(gpus, connect, watch):
    gpus.set(0, pids=[11], engine_ratio=0.5)
    source = watch(shell=connect())

    both = await until(source, lambda r: r.processes and r.gpus[0].engine_ratio == 0.5)
    assert (both.source, both.processes) == ("dcgmi+nvidia-smi", [GpuProcess(11, gpus.uuids[0])])

    gpus.switch("dcgmi", works=False)
    alone = await until(source, lambda reading: reading.source == "nvidia-smi")
    assert (len(alone.gpus), alone.lists_all_gpus, gpus.nvml.calls) == (2, False, 0)


async def test_dead_and_hung_nodes_say_so_and_hold_up_no_other(gpus, sshd, connect, watch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sshd.route("hung", silent.getsockname()[1])
        sshd.route("dead", free_port())
        hung = asyncio.create_task(connect("hung").run(["true"], 600))

        reason = await failure(watch(shell=connect("dead")), "Connection refused")
        await until(watch("nvidia-smi", shell=connect()))

        assert reason.startswith("Cannot reach dead over SSH")
        hung.cancel()
        with pytest.raises(NodeUnreachable, match="no login in"):
            await connect("hung").run(["true"], 0.2)
