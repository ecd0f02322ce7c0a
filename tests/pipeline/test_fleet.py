"""The fleet view fences off what a paused or replaying worker publishes."""

from itertools import permutations

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import Finding, NodeState
from gpuwarden_sinks.fleet.view import RESOLVED_KEPT_MS, Fleet

KEY = "default/n1"


def state(offset, *open_findings, **fields):
    return NodeState(
        cluster="default", node="n1", offset=offset, open_findings=open_findings, **fields
    )


def finding(offset, id_="a", severity="notice", **fields):
    return Finding(
        **{"kind": "idle", "summary": "", "cluster": "default", "node": "n1"} | fields,
        id=id_,
        severity=severity,
        peak_severity=severity,
        since_ms=0,
        opened_at_ms=0,
        updated_at_ms=offset or 0,
        offset=offset,
    )


class View(Fleet):
    def __init__(self, *records):
        super().__init__(lambda: self.clock_ms)
        self.clock_ms = 0
        self.told = []
        self.on_finding.append(self.told.append)
        for record in records:
            self.apply(record)


def test_in_any_order_the_latest_records_stand():
    records = [finding(1), state(1, "a"), finding(2, severity="warning"), state(2, "a")]
    for order in permutations(records):
        fleet = View(*order)
        assert (fleet.open, fleet.nodes) == ({"a": records[2]}, {KEY: records[3]})


def test_in_any_order_a_resolved_finding_ends_resolved():
    records = [finding(1), state(1, "a"), finding(2, resolved_at_ms=2), state(2)]
    for order in permutations(records):
        fleet = View(*order, *order)
        assert (fleet.open, fleet.resolved) == ({}, {"a": records[2]})
        assert not fleet.open_on(KEY)


def test_a_repeat_tells_no_sink():
    assert len(View(finding(1), state(1, "a"), finding(1), state(1, "a")).told) == 1


def test_a_finding_that_a_later_state_does_not_list_never_opens():
    fleet = View(state(9), finding(1))
    assert not fleet.open
    assert all(told.resolved_at_ms is not None for told in fleet.told)


def test_a_finding_that_is_ahead_of_the_state_opens_until_the_state_denies_it():
    fleet = View(state(1), finding(5))
    assert "a" in fleet.open
    fleet.apply(state(5))
    assert not fleet.open


@pytest.mark.parametrize("silent", [True, False])
def test_a_tombstone_takes_only_a_silent_node(silent):
    fleet = View(state(1, silent=silent))
    fleet.forget_node(KEY)
    assert (KEY in fleet.nodes) != silent


def test_sinks_hear_of_an_open_finding_that_a_tombstone_takes():
    fleet = View(finding(1))
    fleet.forget_finding("a")
    assert not (fleet.open or fleet.resolved)
    assert fleet.told[-1].resolved_at_ms is not None


def test_resolved_findings_are_kept_for_an_hour():
    fleet = View(finding(2, resolved_at_ms=2))
    fleet.clock_ms = RESOLVED_KEPT_MS
    assert not fleet.forget_resolved()
    fleet.clock_ms += 1
    assert [old.id for old in fleet.forget_resolved()] == ["a"]
    assert not fleet.resolved


def test_the_servers_own_findings_are_not_fenced_by_state_nor_reopened_by_their_echo():
    fleet = View()
    fleet.declare("stranded", [finding(None, kind="stranded")])
    echo = fleet.open["a"]
    fleet.apply(state(9))
    assert fleet.open == {"a": echo}
    fleet.clock_ms = 1
    fleet.declare("stranded", [])
    fleet.apply(echo)
    assert not fleet.open


def test_when_offsets_start_again_only_what_is_confirmed_stays():
    own = finding(None, "own", kind="stranded")
    other = replace(state(90, "gone"), node="n2")
    fleet = View(finding(80), state(90, "a"), finding(80, "gone", node="n2"), other, own)
    fleet.mark_unconfirmed()
    fleet.apply(finding(1))
    fleet.apply(state(1, "a"))
    fleet.forget_unconfirmed()
    assert (fleet.open, fleet.nodes) == ({"a": finding(1), "own": own}, {KEY: state(1, "a")})
