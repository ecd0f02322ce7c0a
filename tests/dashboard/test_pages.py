import re

from msgspec.structs import replace
from playwright.sync_api import expect

from gpuwarden_schemas import Demand, PendingRequest, Workload
from gpuwarden_sinks.fleet.links import finding_page
from tests.dashboard.browsing import refresh, region
from tests.history.helpers import incident, victim
from tests.support import loopback
from tests.support.dashboard import TOKEN
from tests.support.messages import START_MS, facts, gpu, owned, pod

HOSTILE = """=<img src=x onerror="window.ran=1"> '&q=#?%2F `${1}`"""


def test_a_hostile_name_stays_text_on_every_page_and_its_links_work(site, page):
    holder = pod(HOSTILE, namespace=HOSTILE)
    known = facts(owned(holder, HOSTILE, team=HOSTILE), node=HOSTILE, price_usd_per_hour=1.0)
    gpus = [gpu(0.0, holder, model=HOSTILE), gpu(0.0, index=1, model=HOSTILE, xids=(79,))]
    request = PendingRequest(
        holder=holder,
        workload=Workload(kind="Job", name=HOSTILE),
        since_ms=START_MS,
        resource=HOSTILE,
        count=2,
    )
    site.change(lambda: site.timeline.feed(known).run(35, {HOSTILE: gpus}, source=HOSTILE))
    site.change(lambda: site.timeline.feed(Demand(cluster="default", at_ms=0, requests=(request,))))
    site.store_history()
    main = page.get_by_role("main")

    page.goto(site.url)
    region(page, "Top offenders").get_by_role("link", name=HOSTILE).first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{HOSTILE}/{HOSTILE}")
    region(page, "Devices").get_by_role("link", name=HOSTILE).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
    expect(region(page, "Devices")).to_contain_text("CRIT")
    for tab in ("Findings", "Cost", "Insights", "Fragmentation"):
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(tab)
        expect(main).to_contain_text(HOSTILE)
        assert main.locator("img").count() == 0
    page.get_by_role("searchbox").fill(HOSTILE)
    expect(region(page, "Matches").get_by_role("listitem")).to_have_count(3)

    for finding in site.timeline.fleet.open.values():
        page.goto(site.url + finding_page(finding))
        expect(region(page, "Open findings")).to_contain_text(finding.summary.split(" for ")[0])
    assert page.evaluate("window.ran") is None


def test_it_refreshes_in_place_and_says_when_the_server_is_behind_or_unreachable(site, page):
    page.set_viewport_size({"width": 1200, "height": 500})
    page.goto(site.url)
    expect(region(page, "No node has reported yet")).to_be_visible()
    site.change(lambda: site.timeline.run(16, [gpu(0.9, pod("trainer"))]))
    region(page, "Fleet map").get_by_role("link", name="n1: 1 busy").click()

    summary = page.locator("summary")
    summary.focus()
    page.keyboard.press("Enter")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
    scrolled = page.evaluate("scrollY")
    site.change(lambda: site.timeline.run(16, [gpu(0.6, pod("trainer"))]))
    refresh(page)
    expect(page.get_by_text("Mean activity was 60%")).to_be_visible()
    expect(summary).to_be_focused()
    assert page.evaluate("[scrollY, String(getSelection())]") == [scrolled, "n1"]
    assert scrolled > 0

    banners = page.get_by_role("status")
    site.timeline.fleet.set_caught_up(False)
    refresh(page)
    expect(banners).to_contain_text("catching up")
    site.timeline.fleet.set_caught_up(True)
    site.stop_listening()
    refresh(page)
    expect(banners).to_contain_text("The server does not answer. This page is from")
    expect(region(page, "Devices")).to_be_visible()
    site.start_listening()
    refresh(page)
    expect(banners).to_be_empty()


def test_it_asks_for_the_token_and_keeps_it_for_the_tab(site, page):
    def through_a_proxy(route):
        """A proxy that publishes the port passes on its own name, so the server wants a token."""
        headers = {"Host": "gpus.example"}
        headers["Authorization"] = route.request.headers.get("authorization", "")
        response = loopback.request("GET", route.request.url, headers=headers)
        route.fulfill(status=response.status, body=response.text)

    page.route("**/api/**", through_a_proxy)
    page.goto(f"{site.url}/#/findings")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused that token.")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_label("Stay signed in").uncheck()
    page.keyboard.press("Enter")
    expect(page.get_by_text("No findings are open.")).to_be_visible()
    page.reload()
    expect(page.get_by_text("No findings are open.")).to_be_visible()
    assert TOKEN not in page.url + page.content()
    assert page.evaluate("localStorage.length") == 0


def test_a_chart_draws_a_gap_as_a_gap_and_reads_out_its_values(site, page):
    readings = {
        "gpu_util_percent": 54.0,
        "sm_ratio": 0.24,
        "tensor_ratio": 0.24,
        "dram_ratio": 0.24,
    }
    gpus = [gpu(0.24, pod("job"), **readings)]
    site.change(lambda: site.timeline.run(20, gpus).wait(20).run(21, gpus))
    site.store_history()
    page.goto(f"{site.url}/#/node?cluster=default&node=n1")
    chart = page.get_by_role("img", name="GPU util and Real Util over time")
    assert chart.locator(".line.tone-blue").get_attribute("d").count("M") == 2
    tip = page.get_by_role("tooltip")
    chart.press("End")
    expect(tip).to_contain_text(re.compile("GPU util.* 54%.*Real Util.* 24%"))
    chart.hover()
    expect(tip).to_contain_text(re.compile("GPU util.* \N{EN DASH}.*Real Util.* \N{EN DASH}"))
    expect(page.get_by_role("definition").first).to_have_text("unpriced")

    for address, said in {"node?node=gone": "has no node gone", "nowhere": "No such page"}.items():
        page.goto(f"{site.url}/#/{address}")
        expect(page.get_by_role("main")).to_contain_text(said)


def test_the_map_of_10000_gpus_is_small_and_works_by_keyboard_and_mouse(site, page):
    def grow():
        site.timeline.step({"node-0000": [gpu(0.9, pod("job"), index=n) for n in range(8)]})
        first = site.timeline.fleet.nodes["default/node-0000"]
        for n in range(1, 1250):
            site.timeline.fleet.apply(replace(first, node=f"node-{n:04}"))

    site.change(grow)
    page.goto(site.url)
    fleet_map = page.get_by_role("application", name="Map of 1,250 nodes")
    fleet_map.press("ArrowRight")
    fleet_map.press("ArrowRight")
    expect(page.get_by_role("tooltip")).to_contain_text(re.compile("node-0001.*warming 8"))
    assert page.locator("*").count() < 500
    fleet_map.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("node-0001")
    page.go_back()
    fleet_map.click(position={"x": 8, "y": 8})
    expect(page.get_by_role("heading", level=1)).to_have_text("node-0000")


def test_only_the_dashboards_own_files_are_served(site):
    assert loopback.request("GET", f"{site.url}/static/pages/node.js").status == 200
    for path in ("/static/../parts.py", "/static/%2e%2e/parts.py", "/static/pages"):
        assert loopback.request("GET", site.url + path).status == 404


def test_waste_leads_with_the_total_and_shows_hardware_apart(site, page):
    lazy, train = pod("lazy"), pod("train-0")
    known = facts(owned(lazy, "lazy"), owned(train, "train", "Job"), price_usd_per_hour=9.0)
    gpus = [gpu(0.0, train), gpu(0.0, train, index=1), gpu(0.0, lazy, index=2)]
    site.change(lambda: site.timeline.feed(known).run(60, gpus))
    (node,) = site.timeline.fleet.nodes.values()
    stopped = victim(30, devices=tuple(each.uuid for each in node.devices[:2]), node=node.node)
    site.change(lambda: site.timeline.fleet.put_incident(incident(stopped)))
    site.store_history()
    main = page.get_by_role("main")

    page.goto(site.url)
    expect(main).to_contain_text(re.compile(r"Wasted now\$9.00/h\$3.00/h idle, \$6.00/h hardware"))
    worst = region(page, "Top offenders").get_by_role("row").nth(1)
    expect(worst).to_contain_text(re.compile(r"ml/train.*2 of 2hardware.*\$6.00/h"))
    worst.get_by_role("link").click()
    expect(main).to_contain_text("of $6.00/h$6.00/h hardware")
    page.goto(f"{site.url}/#/cost?by=workload")
    expect(page.get_by_role("columnheader", name="Hardware")).to_be_visible()
    expect(main).to_contain_text("not the holder's doing")
