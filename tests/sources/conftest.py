import pytest

from gpuwarden_agent.sources.choose import SourceChooser
from gpuwarden_common.shell import LocalShell
from gpuwarden_common.ssh import SshShell
from tests.support.gpus.node import Gpus
from tests.support.sshd import Sshd


@pytest.fixture
def gpus(monkeypatch):
    with Gpus(2) as node:
        yield node.install(monkeypatch)


@pytest.fixture
def sshd(gpus):
    with Sshd(path=gpus.bin) as server:
        yield server


@pytest.fixture
async def connect(sshd):
    shells = []

    def make(host="node51"):
        shells.append(SshShell(host, config_file=str(sshd.config)))
        return shells[-1]

    yield make
    for shell in shells:
        await shell.close()


@pytest.fixture
async def watch(gpus):
    """Open the chooser on some sources. A long interval keeps a slow machine from mattering."""
    sources, local = [], LocalShell()

    def make(*names, interval=None, shell=None):
        # dmon prints twice an interval, so tests that use it need a short one.
        interval = interval or (0.4 if not names or "dcgmi" in names else 60)
        sources.append(SourceChooser(gpus.settings(*names), interval, shell or local))
        return sources[-1]

    yield make
    for source in sources:
        await source.close()
    await local.close()
