"""The sink's tests mean something only if the stand-in is as strict as PagerDuty."""

import pytest

from tests.support import loopback
from tests.support.pagerduty import DROP, HANG, ROUTING_KEY

PAYLOAD = {"summary": "GPU 0 is idle", "source": "node-a", "severity": "warning"}


def send(pagerduty, action="trigger", *, timeout=30, **fields):
    event = {"routing_key": ROUTING_KEY, "event_action": action, "dedup_key": "k"}
    event |= {"payload": PAYLOAD} if action == "trigger" else {}
    return loopback.request("POST", pagerduty.url, event | fields, timeout=timeout).status


def test_a_trigger_joins_its_open_alert_and_opens_a_new_one_after_a_resolve(pagerduty):
    for action in ("resolve", "trigger", "trigger", "resolve", "trigger"):
        assert send(pagerduty, action) == 202
    assert [alert.state for alert in pagerduty.alerts] == ["resolved", "triggered"]


def test_a_resolve_through_another_routing_key_is_dropped(pagerduty):
    send(pagerduty)
    assert send(pagerduty, "resolve", routing_key="1" * 32) == 202
    assert list(pagerduty.open_alerts) == ["k"]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"routing_key": "short"}, "routing_key"),
        ({"event_action": "close"}, "event_action"),
        ({"dedup_key": "k" * 256}, "dedup_key"),
        ({"event_action": "resolve", "dedup_key": None}, "dedup_key"),
        ({"payload": PAYLOAD | {"severity": "notice"}}, "severity"),
        ({"payload": PAYLOAD | {"summary": "s" * 1025}}, "summary"),
        ({"payload": PAYLOAD | {"source": ""}}, "source"),
        ({"payload": PAYLOAD | {"custom_details": "d" * 512 * 1024}}, "bytes"),
        ({"payload": PAYLOAD | {"custom_details": {"mean": float("nan")}}}, "JSON"),
    ],
)
def test_an_invalid_event_is_refused(pagerduty, fields, complaint):
    assert send(pagerduty, **fields) == 400
    assert complaint in pagerduty.rejected[0].errors[0]
    assert not pagerduty.alerts


def test_each_routing_key_has_its_own_rate_limit(pagerduty):
    assert [send(pagerduty) for _ in range(121)] == [202] * 120 + [429]
    assert send(pagerduty, routing_key="1" * 32) == 202


def test_a_fault_loses_the_event_unless_told_to_lose_only_the_answer(pagerduty):
    pagerduty.fail(500, times=1)
    assert send(pagerduty, dedup_key="lost") == 500
    assert send(pagerduty, dedup_key="answered") == 202
    pagerduty.fail(HANG)
    with pytest.raises(TimeoutError):
        send(pagerduty, dedup_key="lost", timeout=1)
    pagerduty.fail(DROP, processed=True)
    with pytest.raises(ConnectionError):
        send(pagerduty, dedup_key="unanswered")
    assert list(pagerduty.open_alerts) == ["answered", "unanswered"]
