"""Cost and a team's page, over five weeks of history that `serve` reads from real Kafka."""

import csv
import re
from decimal import Decimal

from playwright.sync_api import expect

from gpuwarden_schemas import encode
from tests.history.helpers import holding, span
from tests.support.messages import START_MS, gpu, pod

DAY, DAYS = 288, 35
UNTIL = f"until_ms={START_MS + DAYS * 86_400_000}"


def five_weeks():
    """From 1 January, five minutes a day of 60 jobs and a free GPU, for $6.10. Half are idle."""
    jobs = [
        holding(f"job-{n}", "idle" if n % 2 else "busy", index=n, team="ab"[n % 2])
        for n in range(60)
    ]
    return [span(day * DAY, *jobs, holding(None, index=60)) for day in range(DAYS)]


def spent(page, part):
    cells = page.locator(f"{part} td[data-label='Spent']").all_inner_texts()
    return [Decimal(re.sub("[$,]", "", cell)) for cell in cells]


def test_rows_add_up_and_the_csv_equals_the_screen_in_every_period(stack, page):
    stack.create_topics()
    stack.send([(each.key.encode(), encode(each)) for each in five_weeks()], role="usage")
    (server,) = stack.up("serve")
    stored = f"/api/v1/history/fleet?hours=840&{UNTIL}"
    stack.wait(lambda: server.get(stored).json().get("total", {}).get("cost_usd") == 213.5)
    total = page.locator("tfoot tr").last
    periods = {f"hours=168&{UNTIL}": "42.70", f"hours=720&{UNTIL}": "183.00"}
    for period, usd in (periods | {"month=2026-01": "189.10"}).items():
        page.goto(f"{server.url}/#/cost?by=workload&{period}")
        expect(total).to_contain_text(f"${usd}")
        first, (free, rest, whole) = spent(page, "tbody"), spent(page, "tfoot")
        assert sum(first) + free + rest == whole == Decimal(usd)
        page.get_by_role("link", name="Next").click()
        expect(page.get_by_text("51 to 60 of 60")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        on_screen = [*first, *spent(page, "tbody"), free, whole]
        assert [Decimal(row["cost_usd"]) for row in rows] == on_screen
    expect(page.get_by_text("history covers 2 h 35 min of the 31 d asked for")).to_be_visible()

    page.get_by_role("link", name="Team", exact=True).click()
    page.get_by_role("link", name="Spread them").click()
    expect(page.get_by_role("columnheader", name="For free GPUs")).to_be_visible()
    page.get_by_role("link", name="b", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Team b")
    expect(total).to_contain_text("$94.55")
    expect(page.get_by_role("region", name="Waste by cause")).to_contain_text("$93.00")
    page.get_by_role("button", name="Jan 2026").click()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Dates").click()
    page.get_by_label("From", exact=True).fill("2026-01-02T00:00")
    page.get_by_label("To", exact=True).fill("2026-01-04T00:00")
    page.get_by_role("button", name="Show").click()
    expect(total).to_contain_text("$6.10")


def test_a_bad_address_gets_a_plain_message(site, page):
    site.change(lambda: site.timeline.run(1, [gpu(0.0)]))
    for address, said in {
        "cost?hours=abc": "Give hours in the address as a number",
        "cost?by=colour": "Give by as one of",
        "insights?month=March": "such as 2026-03",
        "team?team=nobody": "No team of this name",
    }.items():
        page.goto(f"{site.url}/#/{address}")
        expect(page.get_by_role("main")).to_contain_text(said)
    assert site.ask("cost", hours="abc").json()["error"].startswith("Give hours as a number")


def test_old_readings_do_not_look_live(site, page):
    site.change(lambda: site.timeline.run(20, [gpu(0.9, pod("trainer"))]))
    assert site.get("server")["caught_up"]
    fleet = site.timeline.fleet
    later_ms = fleet.now_ms() + 3_600_000
    fleet.now_ms = lambda: later_ms
    assert not site.get("server")["caught_up"]
    page.goto(site.url)
    expect(page.get_by_role("status")).to_contain_text("Most readings are from Jan 1, 00:")
    expect(page.get_by_role("main")).to_contain_text("No current readings")
    expect(page.get_by_role("main")).not_to_contain_text("All are OK")
