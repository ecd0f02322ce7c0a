"""The alert rules and the Grafana dashboard, under a real Prometheus."""

import json
import math
import re

from tests.deploy.helpers import ALERTS, alert_rules
from tests.support.chart import DEPLOY
from tests.support.processes import eventually
from tests.support.prometheus import Prometheus, promtool

SERVER_UP = 'up{job="gpuwarden-server"}'
NODES = 'gpuwarden_nodes{state="reporting"}'
AGE = "gpuwarden_newest_sample_age_seconds"
LAG = "gpuwarden_stream_lag_messages"
UNREADABLE = "gpuwarden_agent_unreadable_nodes"
REQUESTS = 'gpuwarden_alert_requests_total{receiver="pagerduty.oncall",result="%s"}'

# One value a minute for 70 minutes, in promtool's notation.
ZERO, ONE, RISING = "0x70", "1x70", "0+1x70"
HEALTHY = {
    SERVER_UP: ONE,
    NODES: "16x70",
    AGE: "70x70",
    "gpuwarden_stream_messages_total": "0+6000x70",
    REQUESTS % "failed": RISING,
}
TROUBLES = {
    "GpuwardenServerDown": {SERVER_UP: "1x60 0x9"},
    "GpuwardenServerBehind": {"gpuwarden_fleet_caught_up": "1x60 0x9"},
    "GpuwardenNoLeader": {"gpuwarden_server_leader": ZERO, "gpuwarden_fleet_caught_up": ONE},
    "GpuwardenStateUnshared": {"gpuwarden_server_unshared": ONE},
    "GpuwardenStateDamaged": {"gpuwarden_damaged_files": ONE},
    "GpuwardenTelemetryStopped": {AGE: "70x60 130+60x9"},
    "GpuwardenAlertsDelayed": {"gpuwarden_alert_delay_seconds": "0x60 60+60x9"},
    "GpuwardenAlertRefused": {REQUESTS % "refused": "0x60 1x9"},
    "GpuwardenDiskRefusesWrites": {"gpuwarden_alerts_unrecorded": ONE},
    "GpuwardenEventsBehind": {"gpuwarden_event_backlog_objects": ONE},
    "GpuwardenQuarantineBreakerTripped": {
        f'gpuwarden_quarantine_breaker_tripped{{instance="{each}"}}': ONE for each in "ab"
    },
    "GpuwardenServerPartFailing": {'gpuwarden_server_part_failures_total{part="api"}': RISING},
    "GpuwardenServerSkipsRecords": {"gpuwarden_server_skipped_records_total": RISING},
    "GpuwardenProcessDown": {'up{job="gpuwarden-cluster-agent"}': ZERO},
    "GpuwardenWorkerLagging": {LAG: "0+1000x70"},
    "GpuwardenTelemetryExpired": {"gpuwarden_stream_expired_messages_total": "0x60 500x9"},
    "GpuwardenTelemetryRejected": {"gpuwarden_stream_rejected_messages_total": RISING},
    "GpuwardenMessagesDropped": {'gpuwarden_dropped_messages_total{reason="refused"}': RISING},
    "GpuwardenGpusUnreadable": {UNREADABLE: "0x50 1x19"},
    "GpuwardenHoldersUnavailable": {"gpuwarden_agent_unmapped_devices": "8x70"},
    "GpuwardenSchedulerUnreadable": {"gpuwarden_scheduler_up": ZERO},
    "GpuwardenPricesStale": {"gpuwarden_karpenter_prices_up": ZERO},
}
ORDINARY = {
    "a healthy fleet": {},
    "a restart": {SERVER_UP: "1x66 0 0 1 1", "gpuwarden_fleet_caught_up": "1x66 _ _ 0 0"},
    "a standby that is behind": {
        f'gpuwarden_{name}{{instance="{instance}"}}': values
        for name in ("server_leader", "fleet_caught_up")
        for instance, values in (("a", ONE), ("b", ZERO))
    },
    "a fleet scaled down to nothing": {NODES: "16x30 0x39", AGE: "70x30 130+60x39"},
    "a busy worker, ten seconds behind": {LAG: "1000x70"},
    "one bad message": {"gpuwarden_stream_rejected_messages_total": "0x60 1x9"},
    "a new node that waits for its driver": {UNREADABLE: "_x62 1x8"},
    "a node that is switched off": {'up{job="gpuwarden-agent"}': ZERO},
}


def test_each_alert_fires_for_its_own_trouble_and_none_for_ordinary_life(tmp_path):
    def case(name, series, firing):
        samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing]
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "name": name,
            "interval": "1m",
            "input_series": [{"series": s, "values": v} for s, v in (HEALTHY | series).items()],
            "promql_expr_test": [{"expr": expression, "eval_time": "70m", "exp_samples": samples}],
        }

    assert set(TROUBLES) == {rule["alert"] for rule in alert_rules()}
    cases = [case(alert, series, [alert]) for alert, series in TROUBLES.items()]
    cases += [case(name, series, []) for name, series in ORDINARY.items()]
    path = tmp_path / "cases.yaml"
    path.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    assert "SUCCESS" in promtool("test", "rules", path)


def test_every_query_of_the_dashboard_finds_data_and_its_labels_in_the_demo(daemon, tmp_path):
    dashboard = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    demo = daemon("demo", env={"GPUWARDEN_STATE_DIR": str(tmp_path)})
    scrape = {"job_name": "gpuwarden-server", "static_configs": [{"targets": [demo.address]}]}

    with Prometheus(config={"scrape_configs": [scrape]}) as prometheus:
        for target in targets:
            query = target["expr"].replace("$__range", "6h")
            samples = eventually(lambda query=query: prometheus.query(query), timeout=60)
            assert all(math.isfinite(sample.value) for sample in samples), query
            for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
                assert any(label in sample.labels for sample in samples), query


def test_a_second_server_changes_no_figure_in_the_dashboard():
    dashboard = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [target["expr"].replace("$__range", "5m") for target in targets]
    labels = (
        'verdict="idle",health="CRIT",state="silent",severity="critical",nvlink="false",size="8"',
        'verdict="stalled",cause="hardware",state="reporting"',
    )
    # A day apart, one server and then two report the same. Only the leader counts its reclaims.
    start, days = 1_700_000_000, {"a": (0, 86_400), "b": (86_400,)}
    lines = [
        f'{name}{{{own},instance="{server}",pod="{server}"}} {value} {start + day + minute * 60}'
        for name in sorted(set(re.findall(r"gpuwarden_\w+", " ".join(queries))))
        for own in labels
        for server in days
        for day in days[server]
        for minute in range(10)
        for value in [0 if server == "b" and "_reclaim_" in name else minute * len(name)]
    ]
    with Prometheus(backfill="\n".join(lines) + "\n") as prometheus:
        for query in queries:
            one, two = (prometheus.query(query, at=start + day + 540) for day in days["a"])
            assert one and sorted(map(repr, one)) == sorted(map(repr, two)), query
