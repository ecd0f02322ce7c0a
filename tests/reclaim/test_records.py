"""The breaker's arithmetic, savings by span, and the bounds on what is kept."""

import asyncio

import msgspec
import pytest
from prometheus_client import CollectorRegistry

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import Workload
from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.actions.store import KEPT_MAX
from gpuwarden_sinks.reclaim.kubernetes.annotations import restart_of
from gpuwarden_sinks.reclaim.metrics import ReclaimMetrics
from gpuwarden_sinks.reclaim.models import LogEntry
from gpuwarden_sinks.reclaim.savings import (
    KEPT_MS,
    Accrual,
    Savings,
    add_accrual,
    forget_old_savings,
    read_savings,
)
from gpuwarden_sinks.reclaim.settings import OwnerKind, ReclaimSettings
from gpuwarden_sinks.reclaim.store import ReclaimStore
from gpuwarden_sinks.server.store import Store

SETTINGS = ReclaimSettings()


@pytest.mark.parametrize(("workloads", "limit"), [(0, 1), (3, 1), (9, 2), (10, 3), (900, 5)])
def test_the_breaker_allows_five_or_thirty_percent_but_at_least_one(workloads, limit):
    assert SETTINGS.breaker_limit(workloads) == limit


def test_only_stops_within_the_hour_trip_it():
    breaker = Breaker().with_stop("a", 2, 1, SETTINGS).with_stop("b", 2, 1 + HOUR_MS, SETTINGS)
    assert breaker.tripped_at_ms is None
    assert (
        breaker.with_stop("c", 2, 2 + HOUR_MS, SETTINGS).stops_left(2, 99 * HOUR_MS, SETTINGS) == 0
    )


def test_two_copies_agree_whatever_the_clocks_say():
    tripped = Breaker().with_stop("a", 1, 5_000, SETTINGS)
    reset = tripped.reset(now_ms=1_000)
    again = reset.with_stop("b", 1, 2_000, SETTINGS)
    assert Breaker().merged(tripped) == tripped
    assert tripped.merged(reset) == reset.merged(tripped) == reset
    assert reset.merged(again).tripped_at_ms is not None


async def test_savings_are_cut_to_the_span_and_unpriced_is_not_zero():
    store = Store()
    for name, amounts in (
        ("a", {"saved_nano_usd": 2 * 10**9}),
        ("b", {"unpriced_gpu_ms": HOUR_MS}),
    ):
        workload = Workload(kind="Job", name=name, namespace="ml")
        names = {"cluster": "c", "workload": workload, "team": "", "model": "T4"}
        span = {"from_ms": HOUR_MS, "to_ms": 2 * HOUR_MS, "released_gpu_ms": HOUR_MS}
        add_accrual(store, Accrual(**names, **span, **amounts))

    assert await read_savings(store, HOUR_MS * 3 // 2, 9 * HOUR_MS, ["workload"]) == {
        ("ml/Job/a",): Savings(released_gpu_hours=0.5, saved_usd=1, unpriced_gpu_hours=0),
        ("ml/Job/b",): Savings(released_gpu_hours=0.5, saved_usd=None, unpriced_gpu_hours=0.5),
    }
    assert await read_savings(store, 0, HOUR_MS) == {}
    assert await read_savings(store, 0, KEPT_MS, cluster="d") == {}
    forget_old_savings(store, KEPT_MS + 2 * HOUR_MS)
    assert await read_savings(store, 0, KEPT_MS) == {}


async def test_reading_many_days_counts_each_hour_once_and_lets_other_tasks_run():
    store, workload = Store(), Workload(kind="Job", name="a", namespace="ml")
    names = {"cluster": "c", "workload": workload, "team": "", "model": "T4"}
    for at_ms in range(0, 100 * HOUR_MS, HOUR_MS):
        span = {"from_ms": at_ms, "to_ms": at_ms + HOUR_MS, "released_gpu_ms": HOUR_MS}
        add_accrual(store, Accrual(**names, **span))
    turns = []
    asyncio.get_running_loop().call_soon(turns.append, "another task")

    savings = await read_savings(store, HOUR_MS * 3 // 2, 99 * HOUR_MS)

    assert savings[()].released_gpu_hours == 97.5
    assert turns


async def test_the_savings_of_adjacent_spans_add_up():
    store, workload = Store(), Workload(kind="Job", name="a", namespace="ml")
    names = {"cluster": "c", "workload": workload, "team": "", "model": "T4"}
    span = {"from_ms": HOUR_MS - 15_000, "to_ms": HOUR_MS + 45_000, "released_gpu_ms": 60_000}
    add_accrual(store, Accrual(**names, **span, saved_nano_usd=4 * 10**9))

    hours = [await read_savings(store, start, start + HOUR_MS) for start in (0, HOUR_MS)]

    assert [savings.saved_usd for hour in hours for savings in hour.values()] == [1, 3]


def test_a_flood_of_refusals_is_bounded_and_pushes_out_no_action():
    store, actions = Store(), ReclaimMetrics(CollectorRegistry()).actions
    reclaims = ReclaimStore(store, actions)
    reclaims.write(entries=[LogEntry(at_ms=0, action="reclaimed", reason="")])
    for at_ms in (1, 2):
        reclaims.write(
            entries=[LogEntry(at_ms=at_ms, action="refused", reason="")] * (KEPT_MAX + 1)
        )
    assert [entry.at_ms for entry in ReclaimStore(store, actions).log(9999)] == [2] * KEPT_MAX + [0]


@pytest.mark.parametrize(
    ("manager", "hours_later", "phase"),
    [("kubectl", 0.1, "reverted"), ("kubectl", 9, "resumed"), ("keda", 9, "reverted")],
)
def test_a_person_back_at_work_is_no_revert(manager, hours_later, phase):
    entry = {"manager": manager, "fieldsV1": {"f:spec": {"f:replicas": {}}}}
    owner = {"metadata": {"managedFields": [entry]}}
    assert restart_of(owner, ("spec", "replicas"), 0, hours_later * HOUR_MS) == (phase, manager)


@pytest.mark.parametrize(
    "how",
    [{}, {"field": "spec.a", "annotation": "b"}, {"annotation": "b"}, {"field": "metadata.name"}],
)
def test_an_owner_kind_must_say_exactly_how_it_stops(how):
    kind = {"api_version": "a.io/v1", "kind": "A", "plural": "as", "value": True}
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(kind | how, OwnerKind)
