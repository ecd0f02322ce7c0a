from playwright.sync_api import expect

from tests.api.test_ended_jobs import run_jobs
from tests.support.dashboard import TOKEN
from tests.support.messages import facts, gpu, owned, pod


def test_search_leads_to_an_ended_job_and_a_typo_leads_nowhere(site, page):
    site.change(lambda: run_jobs(site.timeline))
    site.store_history()
    page.goto(f"{site.url}/#/search?q=vision half")
    page.get_by_role("link", name="ml/half").click()
    card = page.get_by_role("region", name="Ended pod half-0")
    expect(card).to_contain_text("It never used 1 of its 2 GPUs.")
    expect(card.get_by_role("row")).to_have_count(3)
    for text in ("succeeded", "30 min", "$2.00", "team vision"):
        expect(page.locator("main")).to_contain_text(text)

    page.goto(f"{site.url}/#/workload?namespace=ml&kind=Job&name=hlaf")
    expect(page.get_by_role("heading", name="No such workload")).to_be_visible()


def test_every_hit_of_a_team_can_be_reached(site, page):
    pods = [pod(f"p{n:02}") for n in range(60)]
    known = facts(*(owned(each, each.name, team="vision") for each in pods))
    gpus = [gpu(0.9, each, index=n) for n, each in enumerate(pods)]
    site.change(lambda: site.timeline.feed(known).step(gpus))
    page.goto(f"{site.url}/#/search?q=vision")
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("link", name="ml/p59")).to_be_visible()
    expect(page.get_by_role("link", name="Previous")).to_be_visible()


def test_a_browser_posts_from_the_dashboard_but_not_from_another_site(site, page):
    """The same server under another name is another site. Its /healthz has no content policy."""
    page.set_extra_http_headers({"Authorization": f"Bearer {TOKEN}"})  # As a proxy would add it.
    post = """([url, name, mode]) => fetch(url, {method: "POST", mode, body: JSON.stringify(
        {scope: "node", name, hours: 1, reason: "repair", by: "ana"})}).then(() => null)"""
    route = f"{site.url}/api/v1/silences"
    page.goto(site.url)
    page.evaluate(post, [route, "own", "cors"])
    page.goto(f"{site.url.replace('127.0.0.1', 'localhost')}/healthz")
    with page.expect_response(route) as answer:
        page.evaluate(post, [route, "other", "no-cors"])
    assert answer.value.status == 403
    assert [silence["name"] for silence in site.get("silences")["active"]] == ["own"]
