"""Who is offered which control."""

import re

from playwright.sync_api import expect

from gpuwarden_cli.config.settings import HttpSettings
from gpuwarden_common.health_causes import CAUSES, Clears
from gpuwarden_schemas import Secret
from tests.dashboard.browsing import act, button, region, sign_in
from tests.reclaim.test_judgement import A, member
from tests.support import loopback
from tests.support.dashboard import TOKEN, Site
from tests.support.messages import Timeline, facts, gpu


def test_only_a_person_who_may_write_sees_controls_and_signs_in_once(tmp_path, page):
    (reader := tmp_path / "reader").write_text("to-read")
    with Site(Timeline(), tmp_path, http=HttpSettings(read_token=Secret(str(reader)))) as site:
        site.change(lambda: site.timeline.run(1, [gpu(0.0, xids=(79,))]))
        page.goto(f"{site.url}/#/findings")
        findings = region(page, "Worst first")
        expect(findings).to_contain_text("XID 79")
        expect(findings.get_by_role("button")).to_have_count(0)
        for token in ("to-read", "wrong"):
            sign_in(page, token)
            expect(page.get_by_role("alert")).to_have_text("That token is wrong, or can only read.")
            button(page, "Cancel").click()

        sign_in(page, TOKEN)
        button(findings, "Silence").click()
        page.keyboard.press("Escape")
        assert not site.get("silences")["active"]

        other_tab = page.context.new_page()
        other_tab.goto(f"{site.url}/#/findings")
        expect(button(other_tab, "Acknowledge")).to_be_visible()
        button(other_tab, "Sign out").click()
        expect(button(other_tab, "Acknowledge")).to_have_count(0)


def test_a_refusal_stays_in_its_dialog_and_what_was_typed_is_kept(site, page):
    page.goto(f"{site.url}/#/silences")
    sign_in(page, TOKEN)
    button(page, "New silence").click()
    for label, text in {"Name": "n1", "Reason": " ", "Your name, for the record": "ana"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Give a reason")
    page.get_by_label("Reason").fill("a/b test")
    page.keyboard.press("Enter")
    expect(region(page, "Active")).to_contain_text(re.compile("n1.*a/b test.*ana"))
    act(page, page, "End silence", "has ended")
    expect(region(page, "Active")).to_contain_text("Nothing is silenced.")


def test_inform_mode_shows_its_dry_run_and_offers_no_snooze_without_a_cluster(site, page):
    site.change(lambda: site.timeline.feed(facts(member(A), price_usd_per_hour=2.0)))
    for _ in range(64):
        site.change(lambda: site.timeline.run(1, [gpu(0.0, A)]))
        site.step_reclaimer()
    page.goto(f"{site.url}/#/reclaims")
    sign_in(page, TOKEN)
    expect(region(page, "Dry run").get_by_role("row").nth(1)).to_contain_text("$2.00/h")
    page.get_by_role("link", name="ml/hog").click()
    expect(button(region(page, "Open findings"), "Silence")).to_be_visible()
    expect(region(page, "Reclaiming").get_by_role("button")).to_have_count(0)


def test_the_dashboard_knows_which_faults_an_acknowledgement_clears(site):
    source = loopback.request("GET", f"{site.url}/static/actions.js").text

    def listed(name):
        return set(re.findall(r'"(\w+)"', re.search(f"{name} = (.*)", source)[1]))

    critical = {code for code, cause in CAUSES.items() if cause.state == "CRIT"}
    cleared = {code for code, cause in CAUSES.items() if Clears.ACK in cause.clears}
    assert listed("LINK_FAULTS") == cleared - critical
    assert listed("LASTING_FAULTS") == critical - cleared
