import re
from importlib.resources import files
from typing import get_args

from gpuwarden_schemas import FindingKind
from gpuwarden_sinks.fleet.kinds import KINDS, Category


def test_every_kind_of_finding_has_a_row():
    assert set(KINDS) == set(get_args(FindingKind))
    assert {kind.category for kind in KINDS.values()} == set(get_args(Category))


def test_kinds_that_share_an_alert_agree_on_all_but_the_event_reason():
    rows = {(k.category, k.about, k.alert_name, k.page, k.decided_by) for k in KINDS.values()}
    assert len(rows) == len(get_args(Category))
    assert len({kind.event_reason for kind in KINDS.values()}) == len(KINDS)


def test_the_dashboard_can_filter_by_every_kind():
    script = (files("gpuwarden_sinks.dashboard") / "static/pages/findings.js").read_text()
    listed = re.search(r"const KINDS = \[(.*?)\]", script, re.DOTALL)[1]
    assert re.findall(r'"(\w+)"', listed) == list(KINDS)
