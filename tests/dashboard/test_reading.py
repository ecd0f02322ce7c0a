"""Tables, durations, addresses and phones: what all pages share."""

import re

from playwright.sync_api import expect

from gpuwarden_common.text import duration
from tests.dashboard.browsing import downloaded, refresh, region
from tests.support.messages import facts, gpu, owned, pod

WORKLOAD = "/#/workload?cluster=default&namespace=ml&kind=Deployment&name=hog"


def test_a_download_has_every_page_with_plain_figures_and_no_formula(site, page):
    reasons = ['=HYPERLINK("x"), é', *(f"reason {n}" for n in range(59))]
    for n, reason in enumerate(reasons):
        asked = {"scope": "node", "name": f"n{n}", "hours": n + 1, "reason": reason, "by": "@ana"}
        assert site.post("silences", asked).status == 200
    page.goto(f"{site.url}/#/silences")
    page.get_by_role("link", name="Next").click()
    expect(region(page, "Active")).to_contain_text("51 to 60 of 60")
    rows = downloaded(page, region(page, "Active"))
    assert [row["Reason"] for row in rows] == [f"'{reasons[0]}", *reasons[1:]]
    assert {row["By"] for row in rows} == {"'@ana"}

    pods = {f"n{n:02}": pod(f"hog-{n}") for n in range(33)}
    for node, each in pods.items():
        site.change(
            lambda node=node, each=each: site.timeline.feed(facts(owned(each, "hog"), node=node))
        )
    gpus = {
        node: [gpu(0.9, each, index=n, uuid=f"GPU-{node}-{n}") for n in range(8)]
        for node, each in pods.items()
    }
    site.change(lambda: site.timeline.step(gpus))
    page.goto(site.url + WORKLOAD)
    region(page, "Devices").get_by_role("link", name="Next").click()
    expect(region(page, "Devices")).to_contain_text("257 to 264 of 264")
    rows = downloaded(page, region(page, "Devices"))
    assert len({(row["Node"], row["Device"]) for row in rows}) == len(rows) == 264


def test_a_duration_is_worked_out_when_shown_and_a_resolved_finding_is_in_the_past(site, page):
    hog, fleet = pod("hog"), site.timeline.fleet
    known = facts(owned(hog, "hog"), price_usd_per_hour=2.0)
    site.change(lambda: site.timeline.feed(known).run(166, [gpu(0.0, hog)]))
    site.store_history()
    (finding,) = (each for each in fleet.open.values() if each.kind == "idle")
    lasted = f"idle for {duration(fleet.now_ms() - finding.since_ms)}:"
    assert lasted not in finding.summary
    page.goto(site.url + WORKLOAD)
    expect(region(page, "Open findings")).to_contain_text(lasted)
    expect(page.get_by_role("main")).to_contain_text("Wasted dollars can be less than time")

    site.change(lambda: site.timeline.run(20, [gpu(0.9, hog)]))
    page.goto(f"{site.url}/#/findings?state=resolved&kind=idle")
    expect(region(page, "Latest first")).to_contain_text("was idle for 2 h")

    site.change(lambda: site.timeline.wait(15))
    page.goto(f"{site.url}/#/node?node=n1")
    expect(region(page, "Devices").locator(".verdict")).to_have_text(["silent"])
    expect(region(page, "Why these verdicts").locator(".verdict")).to_have_text(["silent"])


def test_on_a_phone_nothing_that_matters_is_off_the_screen(site, page):
    page.set_viewport_size({"width": 390, "height": 700})
    site.change(lambda: site.timeline.run(20, [gpu(0.0, pod("job"), index=n) for n in range(8)]))
    site.store_history()
    page.goto(f"{site.url}/#/node?node=n1")
    devices = region(page, "Devices")
    devices.get_by_role("link", name="GPU 7").click()
    expect(region(page, "GPU util against Real Util")).to_be_in_viewport(ratio=0.9)
    assert devices.locator(".scrolls").evaluate("box => box.scrollWidth <= box.clientWidth")

    holder = devices.get_by_role("link", name="ml/job").last
    holder.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    holder.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("ml/job")
    page.go_back()
    expect(holder).to_be_in_viewport()
    assert page.evaluate("scrollY") == scrolled > 0

    site.stop_listening()
    refresh(page)
    expect(page.get_by_text("The server does not answer.")).to_be_in_viewport()
    site.start_listening()


def test_a_bad_address_gets_a_plain_message(site, page):
    for address, said in {
        "node?node=n1&hours=abc": "Give hours in the address as a number",
        "node": "The parameter node is missing",
        "workload?name=hog": "The parameter kind is missing",
        "findings?offset=-1": "Give offset in the address as a whole number",
        "findings?kind=abc": "Give kind as one of idle",
        "incidents?state=abc": "Give state as open or resolved",
        "incidents?offset=500": "The list ends before this page",
        "incident?id=abc": "No incident has the id 'abc'",
    }.items():
        page.goto(f"{site.url}/#/{address}")
        expect(page.get_by_role("main")).to_contain_text(re.compile(said))
