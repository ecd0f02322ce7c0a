"""A visitor tries every action on the demo, with no token."""

import re

from playwright.sync_api import expect

from tests.dashboard.browsing import act, button, downloaded, region
from tests.support import loopback


def test_a_visitor_can_try_every_action(daemon, page, tmp_path):
    demo = daemon("demo", env={"GPUWARDEN_STATE_DIR": str(tmp_path)})
    main = page.get_by_role("main")
    for headers, status in (({"Sec-Fetch-Site": "cross-site"}, 403), ({"Host": "a.example"}, 401)):
        route = f"{demo.url}/api/v1/reclaims/reset-breaker"
        assert loopback.request("POST", route, {}, headers=headers).status == status

    page.goto(f"{demo.url}/#/incidents")
    expect(main).to_contain_text("Straggler")
    (hang,) = (row for row in downloaded(page, main) if row["Incident"].startswith("XID 74"))
    assert (hang["GPUs"], hang["At its peak (USD/h)"]) == ("8", "16.00")
    page.get_by_role("link", name="XID 74").click()
    expect(region(page, "What to do")).to_contain_text("Drain the node, and replace the GPU.")
    expect(region(page, "What gpuwarden did")).to_contain_text("stays in quarantine")
    expect(region(page, "Victims").get_by_role("row")).to_have_count(3)
    expect(region(page, "Incidents on a100-05").get_by_role("row")).to_have_count(4)
    act(page, main, "Silence", "Silenced node a100-05", Reason="Replacing GPU 1")
    expect(main).to_contain_text("silenced by ana")
    act(page, main, "End silence", "has ended")

    page.goto(f"{demo.url}/#/quarantine")
    nodes = region(page, "Nodes in quarantine")
    expect(button(nodes, "Return to service")).to_have_count(1)
    act(page, nodes, "Return to service", "Node l4-03 has left quarantine")
    expect(nodes).not_to_contain_text("l4-03")
    act(page, main, "Reset breaker", "The breaker is reset")
    expect(button(main, "Reset breaker")).to_have_count(0)

    page.goto(f"{demo.url}/#/node?cluster=simulated&node=a100-02")
    findings = region(page, "Open findings")
    expect(findings).to_contain_text("a row remap failed")
    expect(button(findings, "Acknowledge")).to_have_count(1)
    act(page, findings, "Acknowledge", "The fault of GPU 7 on a100-02 is cleared.")
    expect(button(main, "Acknowledge")).to_have_count(0)
    page.goto(f"{demo.url}/#/findings?state=resolved")
    expect(main).to_contain_text(re.compile("GPU 7 .* was failing.*acknowledged by ana"))

    page.goto(f"{demo.url}/#/reclaims")
    act(page, main, "Undo", "Restored Deployment staging/preview-api")
    expect(region(page, "Stopped")).to_have_count(0)
    expect(region(page, "Snoozed")).to_contain_text("staging/preview-api")
    act(page, main, "Reset breaker", "The breaker is reset")
    page.get_by_role("link", name="staging/load-test").first.click()
    act(page, region(page, "Reclaiming"), "Snooze", "is snoozed until")
    expect(region(page, "Reclaiming")).to_contain_text(re.compile(r"Not reclaimable.*until \w+ \d"))
    act(page, main, "End snooze", "no longer snoozed")
