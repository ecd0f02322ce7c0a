import asyncio
import getpass
from pathlib import Path

import aiohttp
import pytest
from prometheus_client import CollectorRegistry

from gpuwarden_agent.node.agent import NodeAgent, shells
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.settings import AgentSettings
from gpuwarden_cli.daemons.runtime import serving
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Holder
from tests.node.helpers import create_topics, names, running, stored, until
from tests.support.gpus.node import Gpus
from tests.support.processes import Process, free_port, run_cli
from tests.support.sshd import Sshd


@pytest.fixture
def gpus():
    with Gpus(2) as made:
        yield made


def agent(gpus, source, samples, **settings):
    settings = AgentSettings(
        **{"interval_seconds": 0.2, "kubelet_socket": "/dev/null/no"} | settings
    )
    sources, registry = gpus.settings(source), CollectorRegistry()
    return NodeAgent("c", settings, sources, PriceSettings(), samples.append, registry)


async def test_the_command_publishes_held_and_priced_gpus_and_stops_cleanly(
    gpus, kubelet, settings, daemon, tmp_path
):
    kubelet.give("ml/trainer", gpus.uuids[1])
    (prices := tmp_path / "prices.toml").write_text('[[gpu]]\nmodel="H100"\nusd_per_hour=3')
    env = {
        "NODE_NAME": "gpu-7",
        "GPUWARDEN_KAFKA__PREFIX": settings.prefix,
        "GPUWARDEN_AGENT__INTERVAL_SECONDS": "0.5",
        "GPUWARDEN_PRICES__FILE": str(prices),
    }
    env |= gpus.env("nvml") | kubelet.env
    process = daemon("agent", "--kafka", settings.bootstrap, env=env, ready=False)
    await until(lambda: "does not exist" in process.get("/readyz").text)
    await until(lambda: "gpuwarden_buffered_messages 0.0" not in process.get("/metrics").text)
    await create_topics(settings)
    await asyncio.to_thread(process.wait_ready)
    assert process.stop() == 0, process.log
    samples = await stored(settings)
    last = samples[-1]
    assert (last.key, last.source, last.interval_ms) == ("default/gpu-7", "nvml", 500)
    assert names(last.gpus) == ["", "trainer"]
    assert [gpu.price_usd_per_hour for gpu in last.gpus] == [3, 3]
    assert len({sample.agent_id for sample in samples}) == 1
    assert [sample.at_ms for sample in samples] == sorted({sample.at_ms for sample in samples})
    assert all(sample.at_ms <= sample.sent_at_ms for sample in samples)
    assert process.log.count("does not exist") == 1
    assert "unsent" not in process.log


async def test_an_agent_asks_for_a_restart_when_it_never_gets_nvml_or_loses_it(gpus, monkeypatch):
    monkeypatch.setattr("gpuwarden_agent.node.agent.NEVER_SAMPLED_SECONDS", 0)
    monkeypatch.setattr("gpuwarden_agent.node.agent.NVML_LOST_SECONDS", 0)
    gpus.install(monkeypatch)
    assert agent(gpus, "dcgm-exporter", []).needs_restart() is None
    gpus.switch("nvml", works=False)
    part = agent(gpus, "nvml", [])
    async with running(part):
        assert "No GPU source has worked" in part.needs_restart()
        gpus.switch("nvml", works=True)
        await until(lambda: part.needs_restart() is None)
        gpus.switch("nvml", works=False)
        await until(lambda: "NVML has stopped" in (part.needs_restart() or ""))


async def test_healthz_gives_the_reason_for_a_restart():
    reasons = ["NVML has stopped working.", None]
    probes = serving("127.0.0.1:0", CollectorRegistry(), lambda: None, needs_restart=reasons.pop)
    async with probes as url, aiohttp.ClientSession() as session:
        answers = [await session.get(f"{url}/healthz") for _ in range(2)]
        assert [answer.status for answer in answers] == [200, 503]
        assert "NVML has stopped" in await answers[1].text()


async def test_a_source_that_fails_is_reported_and_sampling_resumes(gpus):
    samples = []
    gpus.switch("dcgm-exporter", works=False)
    part = agent(gpus, "dcgm-exporter", samples, interval_seconds=1)
    assert "503" in await part.why_no_gpus()
    async with running(part):
        await until(lambda: "503" in part.not_ready())
        assert samples == []
        gpus.set(0, pods=["ml/a"])
        gpus.switch("dcgm-exporter", works=True)
        await until(lambda: samples)
    assert names(samples[0].gpus) == ["a", ""]


async def test_over_ssh_a_dead_node_holds_up_no_other_and_holders_are_remote(gpus, monkeypatch):
    samples = []
    with Sshd(path=gpus.bin) as sshd, Process(["sleep", "600"]) as job:
        await until(lambda: Path(f"/proc/{job.pid}/comm").read_text() == "sleep\n")
        gpus.set(1, pids=[job.pid])
        sshd.route("node51", free_port())
        monkeypatch.setenv("PATH", sshd.env["PATH"])
        part = agent(gpus, "nvidia-smi", samples, ssh_nodes="node[51-53]", interval_seconds=2)
        async with running(part):
            await until(
                lambda: len({s.node for s in samples if names(s.gpus) == ["", "sleep"]}) == 2
            )
            await until(lambda: "Cannot reach node51" in str(part.samplers[0].problem_log.reason))
    assert {sample.node for sample in samples} == {"node52", "node53"}
    holder = Holder(kind="process", name="sleep", uid=str(job.pid), user=getpass.getuser())
    assert {held for sample in samples for held in sample.gpus[1].holders or ()} == {holder}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ssh_user": "ops"}, "--nodes"),
        ({"ssh_nodes": "node[51-"}, "brackets do not match"),
        ({"ssh_nodes": "node[1-5000]"}, "too many"),
        ({"ssh_nodes": ","}, "names none"),
    ],
)
def test_a_wrong_list_of_nodes_is_explained(settings, message):
    with pytest.raises(UserError, match=message):
        shells(AgentSettings(**settings))


def test_the_command_refuses_in_one_line():
    done = run_cli("agent", "--kafka", f"127.0.0.1:{free_port()}", "--nodes", "node[51-")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("gpuwarden: 'node[51-' is not a list of nodes")
