"""What the Prometheus client sends, and how it sorts failures, blocking or not."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from gpuwarden_agent.prices.karpenter import KarpenterPrices
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_common import prometheus
from gpuwarden_schemas import Secret

LABELS = {"instance_type": "g5.xlarge", "capacity_type": "spot", "zone": "a"}


@pytest.fixture
async def server():
    async def handle(request):
        server.headers = request.headers
        result = [{"metric": LABELS, "value": [1, "2"]}]
        response = web.json_response({"data": {"result": result}}, status=server.status)
        response.enable_compression(web.ContentCoding.gzip)
        return response

    app = web.Application()
    app.router.add_get("/api/v1/query", handle)
    async with Server(app) as server:
        server.status, server.address = 200, f"127.0.0.1:{server.port}"
        yield server


@pytest.fixture(params=["blocking", "async"])
def query(request):
    def query(url, **options):
        client = prometheus.PrometheusClient(url, token=lambda: "t", token_setting="T", **options)
        if request.param == "async":
            return client.query_async("query", query="up")
        return asyncio.to_thread(client.query, "query", query="up")

    return query


async def test_credentials_and_extra_headers_are_sent(server, query):
    (series,) = await query(server.address, headers={"X-Scope-OrgID": "ml"})
    assert series.value == (1, "2")
    assert (server.headers["Authorization"], server.headers["X-Scope-OrgID"]) == ("Bearer t", "ml")
    await query(f"http://me:p%40ss@{server.address}")
    assert server.headers["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, "PrometheusError"), (422, "QueryTooLarge"), (429, "TemporaryFailure")],
)
async def test_a_failure_says_whether_to_retry(server, query, status, kind):
    server.status = status
    with pytest.raises(prometheus.PrometheusError, match=f"answered {status}") as caught:
        await query(server.address)
    assert type(caught.value).__name__ == kind


async def test_karpenter_sends_its_own_token(server, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    url = f"http://{server.address}"
    reader = KarpenterPrices(
        PriceSettings(prometheus_url=url, prometheus_token=Secret(env="TOKEN"))
    )
    await reader.refresh()
    assert (server.headers["Authorization"], [*reader.prices.values()]) == ("Bearer s3cret", [2])
