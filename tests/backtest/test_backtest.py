"""What given settings would have done. The pods are bare and unconfirmed, as in a recording."""

import pytest

from gpuwarden_schemas import Counters, Holder, Secret
from gpuwarden_sinks.alerts.receivers.webhook import WebhookSettings
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.backtest import Backtest
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from tests.support.messages import MINUTE_MS, START_MS, Timeline, gpu, pod

HOG = pod("hog")


def backtest(minutes, gpus, alerts=None, **reclaim):
    node = Timeline()
    test = Backtest(node.fleet, alerts or AlertSettings(), ReclaimSettings(**reclaim))
    node.pipeline.on_tick.append(test.tick)
    node.run(minutes, gpus).pipeline.finish()
    assert not node.found("reclaim")
    return test.result()


def minute(at_ms):
    return (at_ms - START_MS) / MINUTE_MS


def test_an_idle_pod_pages_once_for_all_its_gpus_and_would_be_reclaimed():
    result = backtest(106, [gpu(0.0, HOG, index=n, price_usd_per_hour=0.526) for n in range(2)])

    (page,) = result.pages
    assert (minute(page.at_ms), page.receivers) == (pytest.approx(30, abs=0.5), ["default"])
    assert "2 GPUs idle" in page.summary
    (reclaim,) = result.reclaims
    assert (reclaim.opted_in, reclaim.gpus) == (False, 2)
    assert 45 <= minute(reclaim.reclaimed_at_ms) <= 47.2
    hours = (106 - minute(reclaim.reclaimed_at_ms)) / 60
    assert result.totals.cost_usd == pytest.approx(1.052 * hours, abs=1e-5)
    assert result.totals.gpu_hours == pytest.approx(2 * hours, abs=1e-5)
    assert result.regrets == []


def test_gpus_without_a_price_are_counted_apart():
    totals = backtest(60, [gpu(0.0, HOG, price_usd_per_hour=6.0), gpu(0.0, HOG, index=1)]).totals
    assert totals.unpriced_gpu_hours == pytest.approx(totals.gpu_hours / 2, abs=1e-5)
    assert totals.cost_usd == pytest.approx(3 * totals.gpu_hours, abs=1e-4)


def late_starter(at):
    return [gpu(0.9 if at > 70 else 0.0, HOG, price_usd_per_hour=6.0)]


def test_a_pod_that_went_on_to_work_is_a_regret_and_saves_no_more():
    result = backtest(100, late_starter)

    (regret,) = result.regrets
    assert minute(regret.worked_at_ms) == pytest.approx(70, abs=0.4)
    unused_minutes = minute(regret.worked_at_ms) - minute(regret.reclaimed_at_ms)
    assert regret.cost_usd == pytest.approx(unused_minutes / 10, abs=0.02)
    assert result.pages[0].resolved_at_ms is not None


def test_a_longer_grace_avoids_that_regret():
    result = backtest(100, late_starter, grace_seconds=3600)
    assert (result.totals.announced, result.reclaims) == (1, [])


def test_a_pod_that_works_for_a_moment_and_leaves_is_a_regret():
    result = backtest(70, lambda at: [gpu(0.5 * (at > 60), HOG) if at < 60.3 else gpu(0.0)])
    assert result.totals.regrets == 1


def test_the_next_holders_work_is_no_regret():
    result = backtest(80, lambda at: [gpu(0.0, HOG) if at < 60 else gpu(0.9, pod("next"))])
    assert (result.totals.reclaims, result.totals.regrets) == (1, 0)
    assert result.totals.cost_usd is None


def test_the_breaker_holds_the_rest_back_for_its_window():
    result = backtest(130, [gpu(0.0, pod(name), index=n) for n, name in enumerate("abc")])

    first, second = result.reclaims
    assert (first.after_reset, second.after_reset) == (False, True)
    assert second.announced_at_ms >= first.reclaimed_at_ms + 60 * MINUTE_MS
    assert result.totals.breaker_trips == 2
    assert [(each.workload.name, each.code) for each in result.spared] == [("c", "breaker")]


def test_a_slurm_job_pages_and_would_be_cancelled_if_it_opted_in():
    result = backtest(60, [gpu(0.0, Holder(kind="job", name="7"))])
    assert result.totals.pages == 1
    assert [(each.jobs, each.opted_in) for each in result.reclaims] == [(("7",), False)]


def test_pages_follow_each_receivers_route_and_no_secret_is_read():
    url = Secret(env="NOT_SET")
    receivers = {
        "chat": WebhookSettings(url=url, min_severity="notice"),
        "hardware": WebhookSettings(url=url, kinds=("health",)),
    }
    gpus = [gpu(0.0, HOG), gpu(0.0, index=1, counters=Counters(row_remap_failed=True))]

    result = backtest(35, gpus, AlertSettings(webhook=receivers))

    assert [(page.kinds, page.severity, page.receivers) for page in result.pages] == [
        (("health",), "critical", ["webhook.chat", "webhook.hardware"]),
        (("idle",), "notice", ["webhook.chat"]),
        (("idle",), "warning", ["webhook.chat"]),
    ]


@pytest.mark.parametrize(
    ("readings", "reclaims"),
    [
        ({"pcie_rx_bytes_per_second": 1e9}, 0),
        ({"pcie_tx_bytes_per_second": 60e6}, 0),
        ({"pcie_tx_bytes_per_second": 2e6, "pcie_rx_bytes_per_second": 15e6}, 1),
        ({"power_watts": 333.0, "power_limit_watts": 350.0}, 0),
        ({"power_watts": 590.0, "power_limit_watts": 160.0}, 1),
        ({"holders": (), "memory_used_mib": 9000.0}, 0),
    ],
)
def test_transfers_working_power_and_a_guessed_holder_prevent_a_reclaim(readings, reclaims):
    assert backtest(50, [gpu(0.0, HOG, **readings)]).totals.reclaims == reclaims
