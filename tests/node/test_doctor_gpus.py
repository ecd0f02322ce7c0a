"""What the doctor says about readings, holders and GPUs that look alike."""

import pytest

from gpuwarden_agent.settings import AgentSettings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.gpus import check_nodes
from gpuwarden_common.caveats import CAVEATS, GUESSED_HOLDER, NO_PIPES
from gpuwarden_common.duplicates import SAME_UUID
from tests.support.gpus.node import Gpus


@pytest.fixture
def gpus(monkeypatch):
    with Gpus(3) as node:
        yield node.install(monkeypatch)


async def examine(gpus, source):
    agent = AgentSettings(kubelet_socket=str(gpus.bin / "absent"))
    checks = await check_nodes(Settings(agent=agent, sources=gpus.settings(source)))
    return {check.subject: (check.status, check.detail) for check in checks}


async def test_a_default_exporter_gets_each_rule_that_it_cannot_serve(gpus):
    gpus.set(0, memory_used_mib=850)
    gpus.kernel_log.unlink()

    checks = await examine(gpus, "dcgm-exporter")

    for subject, status, words in [
        ("arithmetic pipes", "warning", CAVEATS[NO_PIPES]),
        ("throttling", "warning", "power brake"),
        ("recovery action", "warning", "add field 1523"),
        ("PCIe width", "warning", "add field 238"),
        ("holders", "warning", CAVEATS[GUESSED_HOLDER]),
        ("kernel log", "note", "No such file"),
    ]:
        assert checks[subject][0] == status
        assert words in checks[subject][1]


async def test_twins_and_a_failing_gpu_are_named_and_are_no_lack_of_readings(gpus):
    first, _, last = gpus.uuids
    gpus.set(1, uuid=first)
    gpus.set(2, sensors_fail=True)

    checks = await examine(gpus, "nvml")

    assert checks[f"{first}#1"] == ("warning", SAME_UUID)
    assert (checks[last][0], checks["kernel log"][0]) == ("problem", "ok")
    assert "temperature" not in checks
