"""An XID is sent when it happens. No second reading is due in these tests, unless one is taken."""

import asyncio
import os
import time
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuwarden_agent.node.agent import NodeAgent
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.settings import AgentSettings
from gpuwarden_common import clock
from gpuwarden_common.errors import SourceUnavailable
from tests.node.helpers import running, until
from tests.support.gpus.node import Gpus
from tests.support.processes import eventually_async

CHANGED = "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"


@pytest.fixture
def gpus(monkeypatch):
    with Gpus(2) as made:
        yield made.install(monkeypatch)


class Watched:
    def __init__(self, gpus, source, interval_seconds):
        self.sent = []
        settings = AgentSettings(interval_seconds=interval_seconds, kubelet_socket="/dev/null/no")
        self.agent = NodeAgent(
            "c",
            settings,
            gpus.settings(source),
            PriceSettings(),
            self.sent.append,
            CollectorRegistry(),
        )
        self.read = self.agent.samplers[0].sample

    async def told(self, index, code):
        def first():
            return next((each for each in self.sent if code in each.gpus[index].xids), None)

        return await eventually_async(first, interval=0.01)


@asynccontextmanager
async def watching(gpus, source="nvml", interval_seconds=60):
    node = Watched(gpus, source, interval_seconds)
    async with running(node.agent):
        await until(lambda: node.sent)
        yield node


def xids(sample):
    return [gpu.xids for gpu in sample.gpus]


async def test_an_xid_comes_in_a_copy_of_the_last_sample_though_its_gpu_hangs(gpus):
    gpus.set(1, engine_ratio=0.9, memory_used_mib=4000, pids=[os.getpid()])
    gpus.log_xid(0, 48)
    async with watching(gpus) as node:
        calls = gpus.nvml.calls
        gpus.hang(1)
        gpus.xid(1, 119)
        await node.told(1, 119)
        assert gpus.nvml.calls == calls
        gpus.heal(1)

    first, extra = node.sent
    assert first.gpus[0].old_xids == (48,)
    assert first.gpus[1].holders
    expected = (replace(first.gpus[0], old_xids=()), replace(first.gpus[1], xids=(119,)))
    assert extra == replace(first, at_ms=first.at_ms + 1, gpus=expected)


@pytest.mark.parametrize("source", ["nvml", "dcgm-exporter", "nvidia-smi"])
async def test_the_kernel_log_tells_of_a_gpu_that_is_gone_and_other_lines_send_nothing(
    gpus, source
):
    async with watching(gpus, source) as node:
        gpus.log("eth0: link up")
        gpus.log("NVRM: Xid (PCI:0000:ff:00): 48, a GPU that this agent may not see")
        await until(lambda: not gpus.log_is_unread())
        gpus.lose(1)
        gpus.log_xid(1, 79)
        await node.told(1, 79)

    assert [xids(sample) for sample in node.sent] == [[(), ()], [(), (79,)]]
    assert {sample.source for sample in node.sent} == {source}


@pytest.mark.parametrize("log_first", [False, True])
async def test_an_xid_that_both_tell_of_counts_once(gpus, log_first):
    first, second = (gpus.log_xid, gpus.xid) if log_first else (gpus.xid, gpus.log_xid)
    async with watching(gpus) as node:
        first(0, 48)
        await node.told(0, 48)
        second(0, 48)
        second(1, 64)
        await node.told(1, 64)
        regular = await node.read()

    assert [xids(sample) for sample in node.sent[1:]] == [[(48,), ()], [(), (64,)]]
    assert xids(regular) == [(), ()]


async def test_a_recovery_action_is_sent_even_if_nvml_told_of_its_xid_first(gpus):
    async with watching(gpus) as node:
        gpus.xid(0, 154)
        await node.told(0, 154)
        gpus.log_xid(0, 154, CHANGED)
        await eventually_async(lambda: node.sent[-1].gpus[0].recovery_action == "reboot")

    assert [xids(sample) for sample in node.sent[1:]] == [[(154,), ()], [(), ()]]


async def test_a_storm_sends_its_code_once_and_holds_back_no_other(gpus):
    async def storm():
        for _ in range(4):
            gpus.xid(0, *[13] * 60)
            for _ in range(500):
                gpus.log_xid(0, 13)
            await until(lambda: not gpus.log_is_unread())

    async with watching(gpus) as node:
        await storm()
        regular = await node.read()
        await storm()
        gpus.xid(0, *[13] * 60, 79)
        await node.told(0, 79)

    assert [set(sample.gpus[0].xids) for sample in node.sent] == [set(), {13}, {13, 79}]
    assert set(regular.gpus[0].xids) == {13}


async def test_times_rise_even_within_one_millisecond(gpus, monkeypatch):
    monkeypatch.setattr(clock, "now_ms", lambda: 1_700_000_000_000)
    async with watching(gpus) as node:
        gpus.xid(0, 48)
        await node.told(0, 48)
        regular = await node.read()

    assert [sample.at_ms % 1000 for sample in (*node.sent, regular)] == [0, 1, 2]


async def test_an_xid_does_not_wait_for_a_reading_that_hangs(gpus):
    async with watching(gpus) as node:
        gpus.hang(1)
        calls, reading = gpus.nvml.calls, asyncio.create_task(node.read())
        await until(lambda: gpus.nvml.calls > calls)
        gpus.xid(1, 119)
        extra = await node.told(1, 119)
        gpus.heal(1)
        regular = await reading

    assert xids(regular) == [(), ()]
    assert regular.at_ms > extra.at_ms


async def test_old_readings_are_not_sent_again_and_the_xid_waits(gpus, monkeypatch):
    monkeypatch.setattr("gpuwarden_agent.node.sampler._CURRENT_FOR_INTERVALS", 0)
    async with watching(gpus, "dcgm-exporter") as node:
        gpus.switch("dcgm-exporter", works=False)
        with pytest.raises(SourceUnavailable):
            await node.read()
        gpus.log_xid(1, 79)
        await until(lambda: not gpus.log_is_unread())
        gpus.switch("dcgm-exporter", works=True)
        regular = await node.read()

    assert len(node.sent) == 1
    assert xids(regular) == [(), (79,)]


async def test_waits_that_fail_at_once_do_not_spin_or_hide_another_gpus_xid(gpus):
    async with watching(gpus) as node:
        started, waits = time.monotonic(), gpus.nvml.waits
        gpus.lose(0)
        await until(lambda: gpus.nvml.waits > waits + 5)
        assert gpus.nvml.waits - waits < 5 + 100 * (time.monotonic() - started)
        gpus.xid(1, 48)
        await node.told(1, 48)


async def test_xids_still_come_after_nvml_is_opened_again(gpus):
    async with watching(gpus) as node:
        gpus.resize(3)
        assert len((await node.read()).gpus) == 3
        node.sent.clear()
        gpus.xid(2, 79)
        await node.told(2, 79)


async def test_a_plain_file_as_the_log_is_read_with_each_sample(gpus):
    gpus.kernel_log.unlink()
    gpus.kernel_log.touch()
    async with watching(gpus) as node:
        gpus.xid(0, 48)
        await node.told(0, 48)
        gpus.kernel_log.write_text("4,1,1,-;NVRM: Xid (PCI:0000:1b:00): 79, gone\n")
        samples = [await node.read(), *node.sent]

    assert [code for sample in samples for code in sample.gpus[1].xids] == [79]


def test_run_pages_between_samples_and_leaves_nvml_cleanly(gpus, daemon, pagerduty, tmp_path):
    env = gpus.env("nvml") | {
        "GPUWARDEN_STATE_DIR": str(tmp_path),
        "GPUWARDEN_AGENT__INTERVAL_SECONDS": "60",
        "GPUWARDEN_ALERTS__PAGERDUTY__MAIN__URL": pagerduty.url,
        "GPUWARDEN_ALERTS__PAGERDUTY__MAIN__ROUTING_KEY": pagerduty.routing_key,
    }
    process = daemon("run", env=env)
    process.wait_until(lambda: 'samples_total{result="ok"} 1' in process.get("/metrics").text)

    gpus.log_xid(1, 79)
    process.wait_until(lambda: pagerduty.alerts, timeout=30)
    gpus.xid(0, 48)
    process.wait_until(lambda: "XID 48" in process.get("/api/v1/findings").text, timeout=30)

    assert "XID 79" in pagerduty.alerts[0].payload["summary"]
    assert process.stop() == 0, process.log
    assert (gpus.nvml.clients, gpus.nvml.misuses) == (0, 0)


async def test_an_xid_is_repeated_if_a_reset_may_have_come_before_it(gpus):
    gpus.set(0, ecc_uncorrected_volatile=2)
    async with watching(gpus) as node:
        gpus.set(0, ecc_uncorrected_volatile=0)
        for index in (0, 1):
            gpus.xid(index, 119)
            await node.told(index, 119)
        assert xids(await node.read()) == [(119,), ()]
        assert xids(await node.read()) == [(), ()]


async def test_the_xids_of_the_sample_that_looked_for_gpus_are_not_lost(gpus):
    gpus.log_xid(0, 79)
    node = Watched(gpus, "nvml", 60)
    assert await node.agent.why_no_gpus() is None
    async with running(node.agent):
        await until(lambda: node.sent)
    assert node.sent[0].gpus[0].old_xids == (79,)
