"""The first start reads the past: one seeded fleet, through Prometheus and as agents send it."""

import json
import time
from bisect import bisect
from collections import Counter, defaultdict
from functools import cache

import msgspec
import pytest
from msgspec.structs import replace

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_schemas import NodeSample
from gpuwarden_sinks.history.models import PastFindings
from gpuwarden_stream.engine.settings import Rules
from tests.support.gpus.readings import PER_INSTANCE, READINGS
from tests.support.messages import MINUTE_MS, gpu, pod, sample
from tests.support.prometheus import Prometheus
from tests.support.replay import series
from tests.support.stack import metric

HOURS = 3
USD_PER_HOUR = 2.0


def seeded_samples(now_ms):
    """The simulated fleet, and a node whose idle pod and overheating both ended long ago."""
    simulator = Simulator(now_ms, gpus=92, seed=14)
    for minutes_ago in range(HOURS * 60, -1, -1):
        at_ms = now_ms - minutes_ago * MINUTE_MS
        step = [m for m in simulator.step(at_ms, MINUTE_MS) if isinstance(m, NodeSample)]
        load = {"temperature_celsius": 99 if 100 < minutes_ago < 130 else 40}
        mended = gpu(0.0 if minutes_ago > 90 else 0.9, pod("dozed"), model="NVIDIA L4", **load)
        for each in (*step, sample(at_ms, [mended], "mended", interval_ms=MINUTE_MS)):
            gpus = tuple(replace(g, price_usd_per_hour=USD_PER_HOUR) for g in each.gpus)
            yield replace(each, cluster="default", gpus=gpus)


def as_exported(samples):
    """Return OpenMetrics with what an exporter with every field would have shown."""
    lines, last_xid = defaultdict(list), {}
    for each in samples:
        for whole in each.gpus:
            if whole.xids:
                last_xid[whole.uuid] = whole.xids[-1]
            of_gpu = {
                key: getattr(whole, key, getattr(whole.counters, key, None)) for key in READINGS
            }
            of_gpu |= {"xid_gauge": last_xid.get(whole.uuid, 0), "recovery_action": None}
            name = f'gpu="{whole.index}",UUID="{whole.uuid}",modelName="{whole.model}"'
            for device in whole.instances or [whole]:
                labels = f'{name},Hostname="{each.node}"'
                if device is not whole:
                    labels += f',GPU_I_ID="{device.id}",GPU_I_PROFILE="{device.profile}"'
                held = [f',namespace="{h.namespace}",pod="{h.name}"' for h in device.holders or ()]
                for key, value in (of_gpu | {k: getattr(device, k) for k in PER_INSTANCE}).items():
                    for holder in (held or [""]) if value is not None else ():
                        series = f"DCGM_FI_{READINGS[key][2]}{{{labels}{holder}}}"
                        lines[series].append(f"{series} {float(value)} {each.at_ms / 1000}\n")
    return "".join(line for series in sorted(lines) for line in lines[series])


@pytest.fixture(scope="module")
def samples():
    return list(seeded_samples(int(time.time() + 600) * 1000))


@pytest.fixture(scope="module")
def prometheus(samples):
    """Its samples reach ten minutes ahead, so that it stays current while the tests run."""
    with Prometheus(backfill=as_exported(samples)) as server:
        yield server


def by_agents(samples):
    """Return the findings and the dollars of the samples, when agents send them."""
    pipeline, usage = Pipeline(Rules()), []
    pipeline.on_usage.append(usage.append)
    for each in samples:
        pipeline.feed(each)
    pipeline.flush()
    dollars = Counter()
    for row in (row for span in usage for row in span.holdings):
        dollars.update({verdict: nano / 1e9 for verdict, nano in row.cost_nano_usd.items()})
    return [*pipeline.fleet.open.values(), *pipeline.fleet.resolved.values()], dollars


@pytest.mark.parametrize(
    "commands",
    [["run"], pytest.param(["serve", "stream", "agent"], marks=pytest.mark.long)],
    ids=["run", "kafka"],
)
def test_the_past_gives_the_agents_findings_and_dollars_once_and_pages_only_for_what_is_open(
    request, tmp_path, pagerduty, samples, prometheus, following, commands
):
    stack = request.getfixturevalue("stack" if "agent" in commands else "alone")
    prices = tmp_path / "prices.toml"
    models = {g.model for each in samples for g in each.gpus}
    prices.write_text(
        "".join(f'[[gpu]]\nmodel="{m}"\nusd_per_hour={USD_PER_HOUR}\n' for m in models)
    )
    stack.page(pagerduty).set(prometheus__url=prometheus.url, prices__file=prices)
    daemons = [stack.start(command) for command in following(commands, prometheus.url)]
    server, follower = daemons[0], daemons[-1]

    def read_to_ms():
        return metric(follower, "gpuwarden_prometheus_read_timestamp_seconds") * 1000

    stack.wait(lambda: read_to_ms() > samples[0].at_ms + 30 * MINUTE_MS)
    follower.kill()
    follower.start().wait_ready()
    by_count = cache(lambda count: by_agents(samples[:count]))

    def agents():
        """Another minute of samples may be read at any moment."""
        return by_count(bisect(samples, read_to_ms(), key=lambda each: each.at_ms))

    def outline(findings):
        # Silence is counted in ticks, which the worker takes from its own clock.
        return Counter(
            (f.kind, f.node, f.uuid, f.since_ms, f.resolved_at_ms is None)
            for f in findings
            if f.kind != "node_silent" or commands == ["run"]
        )

    def found():
        answer = server.get("/api/v1/history/findings?limit=500").text
        return outline(msgspec.json.decode(answer, type=PastFindings).findings)

    expected = outline(agents()[0])
    assert {key[0] for key in expected} >= {"idle", "memory_held", "stalled", "health"}
    ended = {key[::4] for key in expected if key[1] == "mended"}
    assert ended == {("idle", False), ("health", False)}
    stack.wait(lambda: found() == outline(agents()[0]))

    def dollars_agree():
        booked, dollars = server.get("/api/v1/history/fleet").json()["total"], agents()[1]
        expected = pytest.approx([dollars.total(), dollars["idle"]], rel=0.01)
        return [booked["cost_usd"], booked["idle_cost_usd"]] == expected

    stack.wait(dollars_agree)

    stack.wait(lambda: len(pagerduty.alerts) > 5)
    assert "mended" not in json.dumps(pagerduty.accepted)
    assert len({alert.payload["summary"] for alert in pagerduty.alerts}) == len(pagerduty.alerts)


@pytest.mark.long
def test_a_pod_that_ended_on_a_node_that_is_gone_keeps_its_owner_and_pages_nobody(
    alone, pagerduty, kubernetes
):
    now = int(time.time())
    times = range(now - 3000, now - 420, 60)
    pod = {"namespace": "ml", "pod": "train-x7k2p"}
    owner = 'namespace="ml",pod="train-x7k2p",owner_kind="Job",owner_name="train"'
    lines = [series("DEV_GPU_UTIL", 0, at, Hostname="gone", **pod) for at in times]
    lines += [
        series("DEV_GPU_UTIL", 0, at, gpu=1, Hostname="stays")
        for at in range(now - 3000, now + 600, 60)
    ]
    lines += [f"kube_pod_owner{{{owner}}} 1 {at}\n" for at in times]
    with Prometheus(backfill="".join(lines)) as prometheus:
        alone.page(pagerduty).set(
            prometheus__url=prometheus.url, kubernetes__kubeconfig=kubernetes.kubeconfig
        )
        (daemon,) = alone.up("run")
        path = "/api/v1/history/findings?finding_kind=idle"
        (finding,) = alone.wait(lambda: daemon.get(path).json()["findings"])
        assert (finding["workload"]["kind"], finding["workload"]["name"]) == ("Job", "train")
        assert finding["peak_severity"] == "warning"
        assert finding["resolved_at_ms"]
        assert metric(daemon, "gpuwarden_findings", kind="node_silent", severity="notice") == 1
        assert daemon.stop() == 0
    assert not pagerduty.requests
