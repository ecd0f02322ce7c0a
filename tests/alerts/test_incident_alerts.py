"""Who is told of an incident, and how often."""

import json

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import DeviceState, Fault, Holding, NodeState, Secret
from gpuwarden_sinks.alerts.receivers.webhook import WebhookSettings
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.pages import Pages
from gpuwarden_sinks.fleet.view import Fleet
from tests.support.alerts import open_alerts
from tests.support.incident_records import incident
from tests.support.sinks import MINUTE, T0, finding

KEY = "gpuwarden/health/default/n1/GPU-n1-0/critical"
JOB = {"job": "llm", "team": "nlp"}


def crit(**fields):
    return finding("health", "critical", **fields)


def hung(nodes=8, gpus=8):
    return [
        finding("stalled", node=f"n{n + 1}", gpu=g, **JOB)
        for n in range(nodes)
        for g in range(gpus)
    ]


def cleared(one, count, **fields):
    faults = [replace(fault, cleared_at_ms=T0 + 1) for fault in one.faults[:count]]
    return replace(one, faults=(*faults, *one.faults[count:]), **fields)


async def test_eight_faults_and_their_victims_are_one_page_across_restarts(serve, everyone, quiet):
    faults, victims = [crit(gpu=n, **JOB) for n in range(8)], hung()
    async with serve(*faults, **everyone.settings) as server:
        server.fleet.put_incident(incident(*faults))
        await quiet(server)
        labels = everyone.labels()
    assert len(labels) == 8
    named = {"incident": "incident-default-n1", "namespace": "ml", "team": "nlp", "workload": "llm"}
    assert all(named.items() <= each.items() for each in labels)

    # The job's name leaves the findings, and must not leave the labels.
    faults = [replace(one, workload=None, holder=None, team="") for one in faults]
    grown = incident(*faults, stopped=victims)
    for _restart in range(2):
        async with serve(*faults, *victims, **everyone.settings) as server:
            server.fleet.put_incident(grown)
            await quiet(server)
            server.fleet.put_incident(replace(grown, cost_usd=99.0, summary="Only dearer."))
            await quiet(server)
        assert everyone.labels() == labels
    (page,) = everyone.pagerduty.alerts
    assert page.dedup_key == KEY
    assert [e["payload"]["custom_details"]["cost_usd_per_hour"] for e in page.events] == [24, 192]
    assert ["64 GPUs stopped" in line for line in everyone.chat.lines] == [False, True]

    async with serve(*faults[1:], *victims, **everyone.settings) as server:
        server.fleet.put_incident(cleared(grown, 1))
        await quiet(server)
        assert everyone.open() == (1, 7)
        server.resolve(*faults[1:], *victims)
        server.fleet.put_incident(cleared(grown, 8, resolved_at_ms=T0 + 1))
        await quiet(server)
    assert everyone.open() == (0, 0)
    assert (len(everyone.pagerduty.alerts), len(everyone.chat.lines)) == (1, 3)


@pytest.mark.parametrize("storm", ["", "first"])
async def test_alerts_of_release_1_0_stay_as_they_are(serve, everyone, quiet, storm):
    faults, dead = [crit(gpu=n) for n in range(3)], finding("node_silent", node="n2")
    async with serve(*faults, dead, **everyone.settings) as server:
        await quiet(server)
        for key, value in server.store.execute("SELECT key, value FROM entries"):
            row = json.loads(value)
            del row["sent"]["alert"]["labels"]
            server.store.table("alerts", dict).put(key, row)
    before = everyone.labels(), list(everyone.pagerduty.accepted), everyone.chat.lines
    held = [replace(one, workload=hung()[0].workload) for one in faults]
    async with serve(*held, dead, **everyone.settings) as server:
        server.fleet.put_incident(incident(*held, stopped=hung(1), storm=storm))
        server.fleet.put_incident(incident(dead, stopped=hung(2)[8:]))
        await quiet(server)
        assert (everyone.labels(), everyone.pagerduty.accepted, everyone.chat.lines) == before
        server.resolve(faults[0])
        await quiet(server)
    assert everyone.open() == (3, 3)


class Story:
    """Pages by receiver, in the logic that live alerting and the backtest share."""

    def __init__(self, **routes):
        self.now_ms = T0
        self.fleet = Fleet(lambda: self.now_ms)
        chats = {
            name: WebhookSettings(url=Secret(env="NOT_SET"), **r) for name, r in routes.items()
        }
        self.pages = Pages(self.fleet, AlertSettings(webhook=chats))

    def tell(self, *findings, incidents=(), minutes=1):
        for one in findings:
            self.fleet.apply(one)
        for one in incidents:
            self.fleet.put_incident(one)
        for _ in range(6 * minutes):
            self.pages.tick(self.now_ms)
            self.now_ms += 10_000
        return self.pages.listed


def test_victims_are_an_alert_only_for_receivers_that_missed_the_incident():
    story = Story(
        all={},
        own={"namespaces": ("m*",)},
        other={"namespaces": ("vision",)},
        waste={"kinds": ("stalled",)},
    )
    fault, victims = crit(), hung()
    pages = story.tell(fault, *victims, incidents=[incident(fault, stopped=victims)])
    assert [(page.kinds, page.receivers) for page in pages] == [
        (("health",), ["webhook.all", "webhook.own"]),
        (("stalled",), ["webhook.waste"]),
    ]


def test_a_job_that_stays_hung_after_the_repair_pages_in_the_end():
    story, fault, victims = Story(), crit(), hung()
    one = incident(fault, stopped=victims)
    story.tell(fault, *victims, incidents=[one])
    ended = tuple(replace(victim, to_ms=story.now_ms) for victim in one.victims)
    over = cleared(one, 1, victims=ended, resolved_at_ms=story.now_ms)
    fixed = replace(fault, updated_at_ms=T0 + 1, resolved_at_ms=T0 + 1)
    assert len(story.tell(fixed, incidents=[over], minutes=10)) == 1
    assert [page.kinds for page in story.tell(minutes=10)] == [("health",), ("stalled",)]


def test_a_dead_node_with_victims_is_critical_under_the_outage_key():
    dead = [finding("node_silent", node=f"n{n}") for n in (1, 2)]
    incidents = [incident(one, stopped=hung(2)[8 * n :][:8]) for n, one in enumerate(dead)]
    (page,) = Story().tell(*dead, incidents=incidents)
    assert (page.key, page.severity) == (f"gpuwarden/node_silent/default/{T0}", "critical")
    assert "Job ml/llm: 64 GPUs at risk, and 16 stopped" in page.summary


def test_a_straggler_is_a_warning_that_resolves():
    slow = (Fault(codes=("slow_clock",), since_ms=T0, uuid="GPU-n1-0"),)
    one = incident(crit(**JOB), cause="straggler", severity="warning", faults=slow, gpus=0)
    story = Story()
    story.tell(incidents=[one])
    (page,) = story.tell(incidents=[cleared(one, 1, resolved_at_ms=T0 + 1)])
    assert (page.severity, page.summary) == ("warning", one.summary)
    assert page.resolved_at_ms


@pytest.mark.parametrize(
    ("early", "idle", "named"),
    [
        ({(2, 1)}, set(), "GPU 1 on n2 stopped first, 1 min before the rest."),
        ({(2, 0), (2, 1)}, set(), "node n2 stopped first"),
        (set(), {(3, 0)}, "GPU 0 on n3 is idle while the rest wait"),
        ({(1, 0), (2, 0)}, set(), ""),
        (set(), set(), ""),
    ],
)
def test_a_hang_without_a_fault_names_what_stands_out(early, idle, named):
    nodes, findings, some = [], [], hung()[0]
    holding = Holding(holder=some.holder, workload=some.workload, since_ms=T0)
    for n in (1, 2, 3):
        devices = [
            DeviceState(
                uuid=f"GPU-n{n}-{g}",
                index=g,
                holdings=(holding,),
                verdict="idle" if (n, g) in idle else "stalled",
                reason="spinning",
                verdict_since_ms=T0,
                health="OK",
                gpu_share=1,
                samples=9,
                stopped_since_ms=T0 + n * 3000 - (MINUTE + 3000 if (n, g) in early else 0),
            )
            for g in (0, 1)
        ]
        state = {"cluster": "default", "offset": 1, "interval_ms": 10_000}
        nodes.append(NodeState(node=f"n{n}", devices=tuple(devices), **state))
        findings += [
            finding("idle" if (n, g) in idle else "stalled", node=f"n{n}", gpu=g, index=g, **JOB)
            for g in (0, 1)
        ]
    (alert,) = open_alerts(findings, T0, nodes=nodes).values()
    assert named in alert.summary
    assert ("first" in alert.summary) == bool(named)
