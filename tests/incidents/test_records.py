"""Overlapping faults, repeats, restarts, stragglers and size."""

import json

import pytest
from msgspec.structs import replace

from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import INCIDENTS, Acknowledgement, TimelineEntry
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.incidents.publisher import message
from gpuwarden_sinks.server.store import Store
from tests.incidents.cluster import WORKS, Cluster, free, hung, minute, node
from tests.support.processes import run_cli
from tests.support.sinks import T0, finding

XID_74 = {"xids": (74,)}


class Server:
    """A decider on a fleet view that is filled by hand."""

    def __init__(self, store=None, now_ms=T0, caught_up=True):
        self.now_ms, self.store = now_ms, store or Store()
        self.fleet = Fleet(lambda: self.now_ms)
        self.decider = Decider(self.fleet, self.store)
        self.fleet.set_caught_up(caught_up)

    def fail(self, **fields):
        crit = finding("health", "critical", at=self.now_ms, health_codes=("xid_74",), **fields)
        self.fleet.apply(crit)
        return crit

    def clear(self, crit):
        self.now_ms += 60_000
        self.fleet.apply(replace(crit, updated_at_ms=self.now_ms, resolved_at_ms=self.now_ms))
        self.decider.step()


def test_overlapping_faults_on_a_node_are_one_incident_until_the_last_clears():
    cluster = Cluster().run(1, free("n1")).step(free("n1", gpu0=XID_74))
    cluster.run(1, free("n1")).step(free("n1", gpu1=XID_74, gpu2=XID_74))

    def ack(uuid):
        cluster.run(1, free("n1"))
        cluster.feed(Acknowledgement(cluster="default", node="n1", at_ms=cluster.now_ms, uuid=uuid))
        return cluster.incident()

    assert ack("GPU-n1-0").resolved_at_ms is None
    incident = ack("")
    assert (minute(incident.resolved_at_ms), incident.gpus, len(incident.faults)) == (4, 3, 3)


def test_the_remedy_rises_with_repeats_and_old_ones_do_not_count():
    server = Server()
    for days in (0, 10, 10, 40):
        server.now_ms += days * DAY_MS
        server.clear(server.fail())

    record = server.decider.records.of_node("default/n1")

    assert [each.repeats for each in record] == [0, 1, 2, 0]
    assert [each.remedy for each in record] == ["reset_gpu", "reboot", "replace", "reset_gpu"]
    assert "this GPU had 2 earlier incidents in 30 days" in record[2].summary


def test_a_gpus_record_follows_it_to_another_node():
    server = Server()
    server.clear(server.fail(uuid="GPU-moved"))
    server.fail(node="n2", uuid="GPU-moved")

    _, second = server.decider.records.of_gpu("GPU-moved")

    assert (second.repeats, second.faults[0].repeats, second.remedy) == (0, 1, "reboot")


def test_a_fault_is_dated_from_crit_and_not_from_an_earlier_warning():
    server = Server()
    server.fleet.apply(warning := finding("health", "notice", cost_usd_per_hour=3.0))
    server.now_ms += DAY_MS

    server.fleet.apply(replace(warning, severity="critical", updated_at_ms=server.now_ms))

    (incident,) = server.fleet.incidents.values()
    assert (incident.since_ms, incident.cost_usd) == (server.now_ms, 0)


def test_nothing_is_decided_while_behind_and_a_missed_fault_is_recorded_once():
    store = Store()
    for _ in range(2):
        server = Server(store, caught_up=False)
        known = dict(server.fleet.incidents)
        server.clear(server.fail())
        assert server.fleet.incidents == known
        server.fleet.set_caught_up(True)

        (incident,) = server.decider.records.all()
        assert incident.resolved_at_ms == T0 + 60_000


@pytest.mark.parametrize("store_survives", [True, False])
def test_a_restart_finds_the_same_incident(store_survives):
    cluster = hung(3)
    before = cluster.incident()
    server = Server(cluster.store if store_survives else None, cluster.now_ms, caught_up=False)
    server.decider.step()

    for record in (*cluster.fleet.open.values(), *cluster.fleet.nodes.values()):
        server.fleet.apply(record)
    server.fleet.set_caught_up(True)

    (after,) = server.fleet.incidents.values()
    assert (after.id, after.gpus, after.cost_usd) == (before.id, 8, before.cost_usd)
    assert (after == before) is store_survives


def test_a_full_disk_delays_only_the_record():
    server = Server()
    server.store.execute("PRAGMA query_only = 1")
    server.fail()
    server.decider.step()
    assert server.fleet.incident_on("default/n1")

    server.store.execute("PRAGMA query_only = 0")
    server.decider.step()

    assert Server(server.store, caught_up=False).fleet.incidents == server.fleet.incidents


def test_the_fifth_node_in_two_minutes_starts_a_storm():
    server = Server()
    for number in range(8):
        server.now_ms += 180_000 if number == 7 else 1000
        server.fail(node=f"n{number}")

    incidents = server.decider.records.all()

    assert [each.storm for each in incidents] == [""] * 4 + [incidents[4].id] * 3 + [""]


def test_a_timeline_keeps_its_first_and_latest_entries_once():
    server = Server()
    server.fail()
    (id_,) = server.fleet.incidents
    for number in [*range(1, 150), 149]:
        server.decider.note(id_, TimelineEntry(at_ms=T0 + number, kind="note", text=str(number)))

    timeline = server.fleet.incidents[id_].timeline

    assert (len(timeline), timeline[0].kind) == (100, "fault")
    assert [entry.text for entry in timeline[-2:]] == ["148", "149"]


def test_the_incident_of_a_job_of_16_000_pods_fits_a_message():
    incident = hung(2).incident()
    incident = replace(incident, victims=incident.victims[:1] * 16_000)

    value = message(incident)

    read = INCIDENTS.decode(value)
    assert len(value) < MESSAGE_BYTES_MAX
    assert 0 < len(read.victims) == 16_000 - read.victims_omitted


FAST = WORKS | {"sm_clock_mhz": 1980.0, "sm_clock_max_mhz": 1980.0}


@pytest.mark.parametrize(
    "slow", [{"sm_clock_mhz": 1100.0, "power_watts": 400.0}, {"throttle_reasons": 0x88}]
)
def test_a_straggler_names_the_job_and_its_cost_and_resolves(slow):
    cluster = Cluster().run(15, node("n0", FAST) | node("n1", FAST, gpu2=slow))

    incident = cluster.incident()
    assert (incident.cause, incident.severity, incident.victims) == ("straggler", "warning", ())
    assert "GPU 2 (NVIDIA H100 80GB HBM3) on n1 is slow" in incident.summary
    assert "slows SlurmJob llm/77, which holds 8 GPUs, at $24.00 an hour" in incident.summary
    assert cluster.run(6, free("n0") | free("n1")).incident().resolved_at_ms


@pytest.mark.parametrize(
    "job",
    [
        node("n1", FAST, gpu0={"sm_ratio": 0.2, "tensor_ratio": 0.05, "power_watts": 200.0}),
        node(
            "n1",
            FAST | {"power_watts": 350.0},
            gpu0={"sm_clock_mhz": 1400.0, "power_watts": 699.0, "throttle_reasons": 0x4},
        ),
        node("n1", FAST, gpu0={"sm_clock_mhz": 1410.0, "model": "NVIDIA A100-SXM4-80GB"}),
        node("n1", FAST, count=1, gpu0={"throttle_reasons": 0x88}),
    ],
    ids=["a light rank", "a heavy rank at its power cap", "another model", "one GPU"],
)
def test_ranks_that_differ_by_design_are_no_stragglers(job):
    assert Cluster().run(15, job).incidents() == []


def test_a_first_sight_of_a_long_warning_that_became_crit_costs_nothing_yet():
    server = Server(now_ms=T0 + DAY_MS)
    codes = "xid_74", "pcie_replays"

    server.fleet.apply(finding("health", "critical", health_codes=codes, updated_at_ms=T0 + DAY_MS))

    assert server.fleet.incident_on("default/n1").since_ms == T0 + DAY_MS


def test_the_demo_shows_a_hung_job_a_repeat_offender_and_a_straggler():
    incidents = json.loads(run_cli("demo", "--json").stdout)["incidents"]

    latest = {each["node"]: each for each in incidents}
    assert (latest["a100-05"]["gpus"], latest["a100-05"]["repeats"]) == (8, 2)
    assert latest["h100-03"]["cause"] == "straggler"
