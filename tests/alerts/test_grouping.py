import pytest
from msgspec.structs import replace

from gpuwarden_cli.config.loader import load_settings
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Holder, NodeState, Secret, Workload
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.receivers.pagerduty import PagerDuty
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.schedule import Schedule
from gpuwarden_sinks.alerts.sent import SentAlerts
from gpuwarden_sinks.fleet.view import Fleet
from tests.support.alerts import open_alerts
from tests.support.sinks import MINUTE, T0, finding

NOW = T0 + 35 * MINUTE


def alerts(findings, *routes, previous=None):
    return open_alerts(findings, NOW, routes, previous)


def silent(number, after_seconds=0, severity="warning"):
    return finding("node_silent", severity, node=f"n{number}", at=T0 + after_seconds * 1000)


def test_a_64_gpu_job_is_one_alert_that_counts_each_dollar_once():
    facts = {"job": "train", "team": "vision", "cost_usd_per_hour": 0.5, "activity_ratio": 0.004}
    findings = [
        finding(kind, node=f"n{node}", gpu=gpu, **facts)
        for kind in ("idle", "memory_held")
        for node in range(8)
        for gpu in range(8)
    ]
    (alert,) = alerts(findings).values()
    assert alert.key == "gpuwarden/waste/default/ml/Job/train"
    assert alert.summary == (
        "Job ml/train (team vision) holds 64 GPUs idle for 35 min at 0.4% activity, with memory "
        "held. Tesla T4 on n0, n1, n2 and 5 more. $32.00 an hour."
    )
    assert alerts(reversed(findings)) == {alert.key: alert}
    assert alerts(findings[5:9]).keys() == {alert.key}


@pytest.mark.parametrize(
    ("prices", "words", "cost"),
    [
        ((0.526, None, None), "At least $0.526 an hour, with no price for 2 GPUs.", 0.526),
        ((None, None), "The cost is unknown, because no price is set.", None),
    ],
)
def test_a_missing_price_is_said_and_is_not_zero(prices, words, cost):
    found = [finding("idle", job="j", gpu=n, cost_usd_per_hour=p) for n, p in enumerate(prices)]
    (alert,) = alerts(found).values()
    assert alert.summary.endswith(words)
    assert alert.cost_usd_per_hour == cost


def test_two_pods_of_a_workload_on_one_shared_gpu_add_their_shares():
    first = finding("idle", job="j", cost_usd_per_hour=0.25)
    second = replace(first, id="other", holder=Holder(kind="pod", name="second", namespace="ml"))
    (alert,) = alerts([first, second]).values()
    assert (alert.size, alert.cost_usd_per_hour) == (1, 0.5)


def test_one_warning_brings_in_the_rest_of_the_workload():
    notices = [finding("idle", "notice", job="j", gpu=gpu) for gpu in range(3)]
    assert not alerts(notices)
    more = [finding("memory_held", job="j"), finding("stalled", job="j", gpu=9, instance=1)]
    (alert,) = alerts(notices + more).values()
    assert "3 GPUs idle for 35 min, with memory held on 1 and 1 MIG instance stal" in alert.summary


def test_what_is_not_one_workload_is_not_one_alert():
    python = Workload(kind="Process", name="python")
    findings = [
        finding("idle", job="j"),
        finding("idle", job="j", namespace="other"),
        finding("idle", job="j", cluster="elsewhere", id="elsewhere"),
        finding("idle", job="a/Job/b", namespace="c"),
        finding("idle", job="b", namespace="c/Job/a"),
        finding("idle", node="host-1", workload=python),
        finding("idle", node="host-2", workload=python),
        finding("health", gpu=0, job="j"),
        finding("health", gpu=1, job="j"),
        finding("stranded", node=None, job="j"),
        finding("reclaim", node=None),
        finding("node_unclaimed"),
        finding("telemetry_fault"),
    ]
    assert len(alerts(findings)) == len(findings)


def test_long_names_leave_keys_distinct_and_the_figures_in_the_summary():
    long = "é\n" * 250
    fields = {"namespace": long, "team": long, "model": long, "cost_usd_per_hour": 1.0}
    found = alerts(
        finding("idle", job=long + end, node=f"{n}{long}", **fields) for end in "ab" for n in "1234"
    )
    assert len(found) == 2
    for key, alert in found.items():
        assert len(key) <= 200
        assert alert.summary.isprintable()
        assert alert.summary.endswith("$4.00 an hour.")


def test_an_outage_is_one_alert_as_it_grows_and_shrinks():
    nodes = [silent(number, after_seconds=10 * number) for number in range(40)]
    current = first = alerts(nodes[:1])
    for moment in (nodes[:5], nodes, nodes[1:], [nodes[20], nodes[39]], nodes[20:21]):
        current = alerts(moment, previous=current)
        assert current.keys() == first.keys()
    (whole,) = alerts(nodes).values()
    assert whole.summary.startswith("40 GPU nodes in cluster default went silent together")


def test_a_node_that_goes_silent_later_has_its_own_alert():
    assert len(alerts([silent(1), silent(2, 600)], previous=alerts([silent(1)]))) == 2


def test_a_drained_node_neither_counts_nor_keeps_an_outage_open():
    drained = silent(2, severity="notice")
    both = alerts([silent(1), drained])
    assert [alert.size for alert in both.values()] == [1]
    assert not alerts([drained], previous=both)


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        (Route(), {"ml-a", "web", "crit"}),
        (Route(min_severity="critical"), {"crit"}),
        (Route(min_severity="notice", kinds=("idle",)), {"ml-a", "ml-b"}),
        (Route(namespaces=("ml-*",)), {"ml-a"}),
        (Route(namespaces=("*",)), {"ml-a", "web"}),
    ],
)
def test_routes(route, expected):
    findings = [
        finding("idle", job="j", namespace="ml-a"),
        finding("idle", "notice", job="j", namespace="ml-b"),
        finding("stalled", job="j", namespace="web"),
        finding("health", "critical"),
    ]
    assert {a.names.get("namespace", "crit") for a in alerts(findings, route).values()} == expected


def test_a_receiver_can_come_from_the_environment():
    variable = "GPUWARDEN_ALERTS__PAGERDUTY__ONCALL__ROUTING_KEY"
    settings = load_settings(env={variable: "0" * 32})
    assert settings.alerts.pagerduty["oncall"].routing_key == Secret(env=variable)


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('[alerts.webhook.chat]\nurl = "https://hunter2"', "is a secret"),
        ('[alerts.webhook.chat]\nurl = {env = "A"}\nkinds = ["idel"]', "Did you mean 'idle'"),
        ('[alerts.alertmanager.a]\nurl = "http://a"', "Did you mean alerts.alertmanager.a.urls"),
        ('[alerts.alertmanager.a]\nurls = ["http://me:hunter2@a"]', "with no password"),
        ('[alerts.alertmanager.a]\nurls = ["a:9093"]', "must look like"),
    ],
)
def test_wrong_settings_are_explained(tmp_path, toml, words):
    (tmp_path / "settings.toml").write_text(toml)
    with pytest.raises(UserError, match=words) as caught:
        load_settings(tmp_path / "settings.toml", env={})
    assert "hunter2" not in str(caught.value)


def test_an_outage_waits_for_the_nodes_whose_agents_had_sent_a_later_batch():
    def due_after_seconds(hold_ms):
        fleet = Fleet(lambda: T0)
        silent = finding("node_silent")
        fleet.apply(NodeState(cluster=silent.cluster, node="n1", offset=-1, hold_ms=hold_ms))
        fleet.apply(silent)
        schedule = Schedule(AlertIndex(fleet), SentAlerts(), PagerDuty, settle_seconds=5)
        schedule.set_routes([Route()])
        schedule.replan(schedule.changed, now=0)
        return [change.due_at for change in schedule.due(now=1000)]

    assert (due_after_seconds(0), due_after_seconds(50_000)) == ([30], [80])
