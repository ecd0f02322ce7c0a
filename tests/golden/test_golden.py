"""The real command on a recorded fleet, compared with the files in expected/.

After an intended change, write the files again and review their diff:

    UPDATE_GOLDEN=1 make test ARGS=tests/golden WORKERS=0

Figures, ids, keys, labels and severities are in expected/facts, and sentences are in
expected/wording. A rewording must change only the second folder.

The input is committed, so that a change to the simulator does not change it. The simulator of
version 1.0 wrote it: `Simulator(end_ms, gpus=84, seed=1)`, which is the showcase fleet, stepped
every 100 seconds through the eight hours up to 2025-03-03 12:00 UTC. input/demand.json is the last
step's `Demand`, and input/telemetry.jsonl.xz has all other kinds of message, one on each line.

Silent nodes and reclaims depend on the wall clock in the daemons, so only the replay shows them.
Import only `gpuwarden_schemas` and test helpers here, so that moving code never changes this test.
"""

import hashlib
import json
import lzma
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_schemas import DEMAND, Acknowledgement, encode
from tests.golden import receivers
from tests.golden.expected_files import check, check_lines
from tests.support.processes import run_cli
from tests.support.stack import metric

INPUT = Path(__file__).with_name("input")
END_MS = 1_741_003_200_000
WASTE = ("idle", "memory_held", "stalled")
# A webhook message lists eight alerts at most, so no webhook here gets more.
WEBHOOKS = {
    "waste": ["idle", "memory_held"],
    "health": ["health", "telemetry_fault"],
    "capacity": ["stalled", "node_unclaimed", "stranded"],
}
# These depend on the wall clock, or on how alerts fell into batches.
UNSTABLE_METRICS = {
    "gpuwarden_alert_delay_seconds",
    "gpuwarden_alert_requests_total",
    "gpuwarden_longest_multi_gpu_wait_seconds",
    "gpuwarden_newest_sample_age_seconds",
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "telemetry.jsonl"
    path.write_bytes(lzma.decompress((INPUT / "telemetry.jsonl.xz").read_bytes()))
    return path


def test_json_report(recording):
    check("report", json.loads(output_of(run_cli("replay", "--json", recording))))


def test_text_report(recording):
    check_lines({"wording/report_text.txt": output_of(run_cli("replay", recording)).splitlines()})


def test_topics_metrics_and_alerts(recording, stack, pagerduty, subtests):
    """Each daemon starts once its input is complete, so that timing cannot change the results."""
    stack.set(rules__silent_seconds=86_400, fragmentation__refresh_seconds=0.2)
    stack.set(cluster="simulated", http__url="https://gpus.example", metrics__devices_max=8)
    output_of(stack.cli("replay", "--kafka", stack.bootstrap, recording))
    stack.up("stream")
    stack.wait_checkpointed()
    findings, states = latest(stack, "findings"), latest(stack, "state")
    usage = [without_offset(record) for record in stack.records("usage")]
    with subtests.test("topics"):
        check("findings", {"findings": list(findings.values())})
        check(
            "state", {key: {"devices": s.pop("devices"), "node": [s]} for key, s in states.items()}
        )
        check("usage", {"usage": summarize_usage(usage)})

    demand = DEMAND.decode((INPUT / "demand.json").read_bytes())
    demand = replace(demand, at_ms=int(time.time() * 1000))
    stack.send([(demand.cluster.encode(), encode(demand))], DEMAND.role)
    with receivers.recorder() as (url, requests):
        add_receivers(stack, pagerduty, url)
        (server,) = stack.up("serve")

        def sent():
            return {
                "pagerduty": receivers.pagerduty_events(pagerduty),
                "alertmanager": receivers.alertmanager_alerts(requests),
                "webhook": receivers.webhook_entries(requests),
            }

        def all_received(**least):
            counts = {name: len(messages) for name, messages in sent().items()}
            assert all(counts[name] >= count for name, count in least.items()), counts
            return True

        alerts = count_alerts(findings.values()) + len(demand.requests)
        # The two faults of a100-02 are one incident, and only Alertmanager has an alert for each.
        counts = {"alertmanager": alerts, "pagerduty": alerts - 1, "webhook": alerts - 1}
        server.wait_until(lambda: all_received(**counts))
        server.wait_until(lambda: metric(server, "gpuwarden_alerts_open") == sum(counts.values()))
        server.wait_until(lambda: metric(server, "gpuwarden_incidents_unpublished") == 0)
        server.wait_until(lambda: metric(server, "gpuwarden_spend_usd_total") == total_usd(usage))
        with subtests.test("metrics"):
            check_lines({"facts/metrics.txt": metric_lines(server)})

        # This clears the node's XID. Its failed row remap stays, and so does the incident.
        stack.publish([Acknowledgement(cluster="simulated", node="a100-02", at_ms=END_MS)])
        server.wait_until(lambda: all_received(alertmanager=alerts + 1))
        assert not pagerduty.rejected
        for name, messages in sent().items():
            with subtests.test(name):
                check(name, {name: messages})


def output_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def add_receivers(stack, pagerduty, url):
    stack.page(pagerduty, min_severity="info").set(
        alerts__alertmanager__main__urls=[url],
        alerts__alertmanager__main__min_severity="info",
        alerts__alertmanager__main__resend_seconds=900,
    )
    for name, kinds in WEBHOOKS.items():
        route = {"url": f"{url}/webhook/{name}", "kinds": kinds, "min_severity": "info"}
        stack.set(**{f"alerts__webhook__{name}__{key}": value for key, value in route.items()})


def without_offset(record):
    """Offsets also count the worker's ticks, which follow the wall clock."""
    return {key: value for key, value in json.loads(record.value).items() if key != "offset"}


def latest(stack, role):
    """Return each key's last record. Timing decides which earlier ones are published."""
    by_key = {record.key.decode(): without_offset(record) for record in stack.records(role)}
    return dict(sorted(by_key.items()))


def count_alerts(findings):
    """Count the wasteful workloads, and the other open findings."""
    return len(
        {
            finding["workload"]["uid"] if finding["kind"] in WASTE else finding["id"]
            for finding in findings
            if "resolved_at_ms" not in finding
        }
    )


def summarize_usage(usage):
    """Return each node's totals, and a digest that covers every field of its records."""
    by_node = defaultdict(list)
    for record in usage:
        by_node[record["node"]].append(record)
    rows = []
    for node, records in sorted(by_node.items()):
        totals = {"verdict_ms": Counter(), "class_ms": Counter(), "cost_nano_usd": Counter()}
        for holding in holdings_of(records):
            for name, total in totals.items():
                total.update(holding.get(name, {}))
        lines = sorted(json.dumps(record, sort_keys=True) for record in records)
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
        types = Counter(record["type"] for record in records)
        rows.append({"node": node, "records": types, "sha256": digest, **totals})
    return rows


def holdings_of(usage):
    return [holding for record in usage for holding in record.get("holdings", ())]


def total_usd(usage):
    nano_usd = sum(sum(row.get("cost_nano_usd", {}).values()) for row in holdings_of(usage))
    return pytest.approx(nano_usd / 1e9, rel=1e-12)


def metric_lines(server):
    lines = []
    for family in text_string_to_metric_families(server.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            wanted = name.startswith("gpuwarden_") and not name.endswith("_created")
            if wanted and name not in UNSTABLE_METRICS:
                pairs = ",".join(f'{key}="{text}"' for key, text in sorted(labels.items()))
                lines.append(f"{name}{{{pairs}}} {family.type} {value:.10g}")
    return sorted(lines)
