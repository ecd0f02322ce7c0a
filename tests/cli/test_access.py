"""Only loopback is ever bound. A caller from beyond it shows in the Host header."""

import asyncio
import stat

import pytest
import typer
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from gpuwarden_cli.config.settings import HttpSettings, Settings
from gpuwarden_cli.daemons.access import Access, AccessDenied, is_loopback
from gpuwarden_cli.daemons.runtime import new_registry, serving
from gpuwarden_cli.daemons.tokens import client_token, server_token
from gpuwarden_cli.main import build_app
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Secret
from tests.support import loopback
from tests.support.dashboard import Site
from tests.support.messages import Timeline

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PUBLISHED = {"Host": "gpuwarden.example.com"}


@pytest.fixture
def token(tmp_path):
    (tmp_path / "secret").write_text(TOKEN)
    return Secret(file=str(tmp_path / "secret"))


@pytest.fixture
async def call(token):
    async def answer(_):
        return web.json_response({})

    routes = [web.route("*", "/api/v1/thing", answer)]
    access = Access(token, HttpSettings())
    async with serving("127.0.0.1:0", new_registry(), lambda: None, routes, access) as url:

        async def call(method, path="/api/v1/thing", **headers):
            return await asyncio.to_thread(loopback.request, method, url + path, headers=headers)

        yield call


def test_every_daemon_listens_on_loopback_by_default():
    commands = typer.main.get_command(build_app()).commands
    defaults = {n: p.default for n, c in commands.items() for p in c.params if p.name == "listen"}
    assert defaults.keys() == {"demo", "run", "agent", "cluster-agent", "stream", "serve"}
    assert {address.partition(":")[0] for address in defaults.values()} == {"127.0.0.1"}


@pytest.mark.parametrize("host", ["127.0.0.1:9470", "localhost:9470", "[::1]:9470"])
async def test_reading_on_loopback_needs_no_token(call, host):
    assert (await call("GET", Host=host)).status == 200


@pytest.mark.parametrize("host", ["gpuwarden.example.com", "localhost.example.com", "192.0.2.1"])
async def test_reading_by_any_other_name_needs_the_token(call, host):
    assert (await call("GET", Host=host)).status == 401
    assert (await call("GET", Host=host, **BEARER)).status == 200


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
async def test_changing_needs_the_token_even_on_loopback(call, method):
    assert (await call(method)).status == 401
    assert (await call(method, **BEARER)).status == 200


@pytest.mark.parametrize(
    "given", ["", "Bearer", "Bearer wrong", f"Bearer {TOKEN[:-1]}", "Bearer é"]
)
async def test_a_wrong_token_is_refused_with_the_remedy(call, given):
    response = await call("POST", Authorization=given)
    assert response.status == 401
    assert "GPUWARDEN_HTTP__TOKEN" in response.json()["error"]
    assert TOKEN not in response.text


async def test_a_rotated_token_takes_effect_at_once(call, tmp_path):
    (tmp_path / "secret").write_text("newer\n")
    assert (await call("POST", **BEARER)).status == 401
    assert (await call("POST", Authorization="Bearer newer")).status == 200


async def test_an_emptied_token_file_lets_nobody_in_and_is_logged(call, tmp_path, caplog):
    (tmp_path / "secret").write_text("")
    response = await call("POST", Authorization="Bearer ")
    assert response.status == 401
    assert "is empty" in caplog.text


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics"])
async def test_probes_and_metrics_need_no_token(call, path):
    assert (await call("GET", path, **PUBLISHED)).status == 200


def test_a_server_bound_beyond_loopback_trusts_no_host_header(token):
    def allowed(**headers):
        request = make_mocked_request("GET", "/api/v1/status", {"Host": "localhost", **headers})
        return Access(token, HttpSettings()).admit(request, bound_to_loopback=False).may_write

    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "192.0.2.1", "node1"]))
    with pytest.raises(AccessDenied):
        allowed()
    assert allowed(**BEARER)


def test_the_real_server_guards_every_route_with_data(tmp_path):
    with Site(Timeline(), tmp_path) as site:
        routes = [route for service in site.server.services for route in service.routes()]
        api = [
            route for route in routes if isinstance(route, web.RouteDef) and "/v1/" in route.path
        ]
        assert {route.method for route in api} == {"GET", "POST"}
        for route in api:
            headers = PUBLISHED if route.method == "GET" else {}
            response = loopback.request(route.method, site.url + route.path, headers=headers)
            assert response.status == 401, route.path


def test_a_server_without_a_token_makes_one_that_only_its_user_reads(tmp_path):
    settings = Settings(state_dir=str(tmp_path / "state"))
    assert client_token(settings) is None
    made = server_token(settings).reveal()
    assert len(made) >= 32
    assert server_token(settings).reveal() == client_token(settings) == made
    assert stat.S_IMODE((tmp_path / "state" / "token").stat().st_mode) == 0o600


@pytest.mark.parametrize("listen", ["9470", ":9470", "localhost", "localhost:70000"])
async def test_an_address_must_name_host_and_port(listen):
    with pytest.raises(UserError, match="is not HOST:PORT"):
        async with serving(listen, new_registry(), lambda: None):
            pass
