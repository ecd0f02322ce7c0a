"""What owners are told, through a real SMTP server."""

import math
import re

import pytest
from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Holder, HolderFacts, NodeFacts, NodeState, SlurmFacts, Workload
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.service import Alerts
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.owners.service import Owners
from gpuwarden_sinks.owners.settings import OwnerSettings
from gpuwarden_sinks.reclaim.snoozes import Snoozes
from gpuwarden_sinks.silences.models import SilenceRequest
from gpuwarden_sinks.silences.service import Silences
from tests.support.incident_records import incident
from tests.support.processes import eventually_async as until
from tests.support.sinks import MINUTE, T0, Server, finding

ANN, BOB = "ann@example.com", "bob@example.com"
HOUR = 60 * MINUTE


def idle(job, **fields):
    return finding("idle", job=job, cost_usd_per_hour=2.5, **fields)


def held(job, notify=ANN, **fields):
    one = idle(job)
    return HolderFacts(holder=one.holder, workload=one.workload, notify=notify, **fields)


def slurm_job(user):
    holder = Holder(kind="job", name="42", namespace="physics", user=user)
    workload = Workload(kind="SlurmJob", name="42", namespace="physics")
    return HolderFacts(holder=holder, workload=workload)


def warning(job, text="gpuwarden will stop it."):
    return finding("reclaim", "notice", node=None, job=job, reclaim_phase="announced", summary=text)


class Site(Server):
    def __init__(self, folder, alerts, owners, holders, findings, later_ms, replayed):
        def build(context):
            self.later_ms, clock = later_ms, context.fleet.now_ms
            context.fleet.now_ms = lambda: clock() + self.later_ms
            self.silences = Silences(context)
            self.owners = Owners(context, owners, alerts, self.silences)
            paging = Alerts(context, alerts, self.silences, self.owners.dispatchers)
            return [self.owners, self.silences, paging]

        super().__init__(folder, build)
        self._replayed, self._offset = replayed, 0
        self.hold(*holders)
        self.open(*findings)

    def hold(self, *holders):
        self._offset += 1
        names = {"cluster": "default", "node": "n1"}
        facts = NodeFacts(**names, at_ms=T0, scheduler="kubernetes", holders=holders)
        self.fleet.apply(
            NodeState(**names, offset=self._offset, replayed=self._replayed, facts=facts)
        )

    async def settle(self, later_ms=0):
        self.later_ms += later_ms
        self.owners.review()
        schedules = [each.schedule for each in self.owners.dispatchers]
        await until(lambda: not any(s.changed or any(s.due(math.inf)) for s in schedules))


@pytest.fixture
def site(tmp_path, mail, chat):
    def start(holders, *findings, later_ms=0, replayed=False):
        webhook = replace(chat.settings["webhook"]["chat"], kinds=("stranded",))
        alerts = AlertSettings(
            settle_seconds=0, email={"relay": mail.settings()}, webhook={"chat": webhook}
        )
        owners = OwnerSettings(
            email="relay",
            domains=("Example.com",),
            slurm_address="{user}@example.com",
            webhooks=("chat",),
        )
        return Site(tmp_path, alerts, owners, holders, findings, later_ms, replayed)

    return start


async def test_each_owner_gets_one_message_for_all_their_waste(site, mail, chat):
    holders = [
        held("a"),
        held("b", " Ann@EXAMPLE.com\n"),
        held("c", BOB),
        held("d", "webhook.chat"),
    ]
    for _restart in range(2):
        async with site(holders, *map(idle, "abcd")) as server:
            await server.settle()
    assert sorted(mail.recipients) == [ANN, BOB]
    text = mail.bodies[mail.recipients.index(ANN)]
    for part in ("Job ml/a holds 1 GPU idle", "Job ml/b", "$2.50 an hour", "Use the GPUs"):
        assert part in text
    assert re.search(r"kubectl annotate --overwrite -n ml job\S*/a \S+/snooze-until=\S+Z", text)
    assert "ml/c" not in text
    (line,) = chat.lines
    assert "Job ml/d" in line


async def test_the_limit_outlives_a_restart_and_never_holds_back_a_warning(site, mail):
    holders = [held(job) for job in "abcd"]
    async with site(holders, idle("a")) as server:
        await server.settle()
    async with site(holders, idle("a"), idle("b"), idle("c"), later_ms=HOUR) as server:
        await server.settle()
        assert len(mail.mails) == 1
        server.open(warning("d"))
        await server.settle()
        assert mail.mails[1]["Subject"] == "Your workload: gpuwarden will stop it."
        await server.settle(3 * HOUR)
        assert [f"ml/{job}" in mail.bodies[2] for job in "abc"] == [False, True, True]
        await server.settle(19 * HOUR)
        assert len(mail.mails) == 3
        await server.settle(2 * HOUR)
    assert [f"ml/{job}" in mail.bodies[3] for job in "abc"] == [True, False, False]
    assert len(mail.mails) == 4


async def test_every_warning_of_many_is_shown_in_full(site, mail, chat):
    jobs = [f"job{n}" for n in range(10)]
    warnings = [warning(job, f"Stopping {job}.") for job in jobs]
    async with site([held(job, "webhook.chat") for job in jobs], *warnings) as server:
        await server.settle()
    assert (len(chat.posts), sum("Stopping job" in line for line in chat.lines)) == (2, 10)


async def test_silences_and_snoozes_mute_waste_but_no_warning(site, mail):
    snoozed = held("b", BOB, snoozed_until="2999-01-01T00:00:00Z")
    async with site([held("a"), snoozed, held("c")]) as server:
        server.silences.create(
            SilenceRequest(scope="team", name="nlp", hours=1, reason="Debugging", by="ann")
        )
        server.open(idle("a", team="nlp"), idle("b"), replace(warning("c"), team="nlp"))
        await server.settle()
        assert [("ml%2Fa" in text, "will stop" in text) for text in mail.bodies] == [(False, True)]
        server.hold(replace(snoozed, snoozed_until="2020-01-01"))
        await server.settle()
    assert mail.recipients == [ANN, BOB]


async def test_a_slurm_jobs_snooze_mutes_its_waste_until_it_ends(site, mail):
    job = slurm_job("ann")
    async with site([job]) as server:
        Snoozes(server.store, server.fleet.now_ms).set(job.workload, server.fleet.now_ms() + HOUR)
        server.open(finding("idle", holder=job.holder, workload=job.workload))
        await server.settle()
        assert not mail.mails
        await server.settle(HOUR)
    assert mail.recipients == [ANN]


async def test_a_slurm_user_is_given_a_comment_that_mutes_the_jobs_waste(site, mail):
    job = slurm_job("ann")
    async with site([replace(job, slurm=SlurmFacts(opt_in=False))]) as server:
        server.open(finding("idle", holder=job.holder, workload=job.workload))
        await server.settle()
        assert not mail.mails
        server.hold(job)
        await server.settle()
    assert "scontrol update JobId=42 Comment=gpuwarden.io/reapable=false" in mail.bodies[0]


async def test_a_guess_an_early_finding_and_a_replay_tell_nobody(site, mail):
    unknown = Workload(kind="Unknown", name="unknown")
    guess = HolderFacts(holder=Holder(kind="unknown", name="unknown"), workload=unknown, notify=ANN)
    findings = finding("idle", workload=unknown), idle("a", severity="notice")
    async with site([guess, held("a")], *findings) as server:
        await server.settle()
    async with site([held("b")], idle("b"), warning("b"), replayed=True) as server:
        await server.settle()
        server.hold()
        await server.settle()
    assert not mail.attempts


@pytest.mark.parametrize(
    "named",
    [
        "ann@example.org",
        "ann@sub.example.com",
        f"{ANN}, {BOB}",
        f"{ANN}\r\nBcc: {BOB}",
        "ann%example.org@example.com",
        f"Ann <{ANN}>",
        "webhook.other",
    ],
)
async def test_a_refused_address_is_logged_and_explained(site, mail, caplog, named):
    async with site([held("a", named)], idle("a")) as server:
        await server.settle()
        contact = server.owners.contact("default", "ml/Job/a")
    assert (contact.refused, contact.recipient, mail.attempts) == (True, "", 0)
    assert "It must be just NAME@Example.com or webhook.chat." in contact.reason
    assert caplog.text.count(f"The owner of Job ml/a is not told. {contact.reason}") == 1


async def test_a_lost_run_is_told_once_even_after_its_pod_has_gone(site, mail):
    crit, stalled = finding("health", "critical", job="a"), finding("stalled", job="b", gpu=1)
    async with site([held("a"), held("b", BOB)], crit) as server:
        server.fleet.put_incident(incident(crit))
        await server.settle()
        assert not mail.mails
        server.hold(held("b", BOB))
        grown = incident(crit, stopped=[stalled])
        released = replace(grown.workloads[0], released=True)
        grown = replace(grown, workloads=(released, grown.workloads[1]))
        server.fleet.put_incident(grown)
        server.open(stalled)
        await server.settle()
        await server.settle(30 * HOUR)
    assert sorted(mail.recipients) == [ANN, BOB]
    text = mail.bodies[mail.recipients.index(BOB)]
    assert "Hardware failed under Job ml/b. On n1: " in text
    assert "It held 64 GPUs, and 1 stopped." in text
    assert "ml/a" not in text


async def test_a_warning_counts_only_once_it_is_delivered(site, mail):
    job = slurm_job("ann")
    ask = "default", job.workload
    async with site([job]) as server:
        owners = server.owners
        assert not owners.why_unreachable(*ask)
        mail.data_reply = "451 Try later"
        with pytest.raises(UserError, match=f"did not reach {ANN}: it answered 451"):
            await owners.warn(*ask, "First.")
        mail.data_reply = None
        await owners.warn(*ask, "Second.")
        assert (owners.was_warned(*ask, "First."), owners.was_warned(*ask, "Second.")) == (0, 1)
        labels = {"receiver": "owners.email.relay", "result": "delivered"}
        assert server.metric("gpuwarden_alert_requests_total", **labels) == 1
    async with site([job], replace(warning("x", "Second."), workload=job.workload)) as server:
        await server.settle()
        assert server.owners.was_warned(*ask, "Second.")
        server.hold(slurm_job("ann,bob"))
        with pytest.raises(UserError, match="refused"):
            await server.owners.warn(*ask, "Third.")
    assert [mail["Subject"] for mail in mail.mails] == ["Your workload: Second."]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"email": "relay"}, "both email and domains"),
        ({"email": "relay", "domains": ("*.example.com",)}, "in full"),
        ({"slurm_address": "{user}@example.org"}, "in one of the domains"),
        ({"webhooks": ("chat",)}, r"add \[alerts.webhook.chat\]"),
    ],
)
def test_wrong_settings_are_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        OwnerSettings(**fields).receivers(AlertSettings())


def test_teams_and_namespaces_must_match_one_workload():
    route = Route(teams=("vis*",), namespaces=("ml",))
    assert [route.wants(idle("a", team=team)) for team in ("vision", "nlp", "")] == [1, 0, 0]
    crit = finding("health", "critical", job="a", team="nlp")
    for namespace, wanted in (("ml", True), ("web", False)):
        one = incident(crit, stopped=[idle("b", team="vision", namespace=namespace)])
        assert route.wants_incident(one, one.workloads) == wanted
