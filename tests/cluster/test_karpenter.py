import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuwarden_agent.prices.karpenter import KarpenterPrices
from gpuwarden_agent.prices.settings import PriceSettings
from tests.support.processes import eventually_async, free_port
from tests.support.prometheus import Prometheus

SPOT = ("g4dn.xlarge", "spot", "a")
ON_DEMAND = ("g4dn.xlarge", "on-demand", "a")
NOT_COSTS = {
    ("g4dn.xlarge", "reserved", "a"): 5.26e-08,
    ("p5.48xlarge", "spot", "a"): 0,
    ("p5.48xlarge", "spot", "b"): "NaN",
}


@pytest.mark.parametrize("part", ["offering_", ""])
async def test_zero_and_reserved_prices_are_left_out_under_either_name(karpenter, part):
    karpenter.name = f"karpenter_cloudprovider_instance_type_{part}price_estimate"
    karpenter.prices = {ON_DEMAND: 0.526, **NOT_COSTS}
    reader = KarpenterPrices(PriceSettings(karpenter_url=karpenter.url))
    await reader.refresh()
    assert reader.prices == {ON_DEMAND: 0.526}


async def test_an_outage_or_a_fresh_karpenter_keeps_the_last_prices(karpenter, caplog):
    karpenter.prices = {ON_DEMAND: 0.526, SPOT: 0.2}
    reader = KarpenterPrices(PriceSettings(karpenter_url=karpenter.url))
    await reader.refresh()
    karpenter.status = 503
    await reader.refresh()
    await reader.refresh()
    assert reader.failing
    assert caplog.text.count("the answer was 503") == 1
    karpenter.status, karpenter.prices = 200, {SPOT: 0.25}
    await reader.refresh()
    assert (reader.prices, reader.failing) == ({ON_DEMAND: 0.526, SPOT: 0.25}, False)


async def test_the_leader_is_found_behind_a_service_with_a_standby(karpenter):
    karpenter.prices = {SPOT: 0.2}
    connections = []

    async def service(request):
        if request.transport not in connections:
            connections.append(request.transport)
        if connections.index(request.transport) < 3:
            return web.Response(text="go_goroutines 7\n")
        return await karpenter.metrics(request)

    app = web.Application()
    app.router.add_get("/metrics", service)
    async with TestServer(app, host="127.0.0.1") as server:
        reader = KarpenterPrices(PriceSettings(karpenter_url=str(server.make_url("/metrics"))))
        await reader.refresh()
    assert (reader.prices, reader.failing) == ({SPOT: 0.2}, False)


async def test_a_password_in_the_url_is_not_logged(caplog):
    url = f"http://me:hunter2@127.0.0.1:{free_port()}"
    await KarpenterPrices(PriceSettings(prometheus_url=url)).refresh()
    assert "cannot be reached" in caplog.text
    assert "hunter2" not in caplog.text


async def test_prices_are_read_through_prometheus(karpenter):
    karpenter.prices = {ON_DEMAND: 0.526, SPOT: 0.2, **NOT_COSTS}
    with Prometheus(targets=[karpenter.address]) as prometheus:
        reader = KarpenterPrices(PriceSettings(prometheus_url=prometheus.url))

        async def read():
            await reader.refresh()
            return reader.prices

        prices = await eventually_async(read, timeout=90, interval=0.5)
    assert prices == {ON_DEMAND: 0.526, SPOT: 0.2}
