"""The read-only token, a proxy's name for the user, and pages of other sites."""

import pytest
from aiohttp import web

from gpuwarden_cli.config.settings import HttpSettings, Settings
from gpuwarden_cli.daemons.tokens import server_token
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Secret
from tests.support import loopback
from tests.support.dashboard import TOKEN, Site
from tests.support.messages import Timeline, gpu

WRITER = {"Authorization": f"Bearer {TOKEN}"}
READER = {"Authorization": "Bearer only-reads", "Host": "gpus.example.com"}
SILENCE = {"scope": "node", "name": "n1", "hours": 1, "reason": "repair"}


def serve(folder, **http):
    (folder / "reader").write_text("only-reads\n")
    settings = HttpSettings(read_token=Secret(file=str(folder / "reader")), **http)
    return Site(Timeline(), folder, http=settings)


def call(site, route, headers, body=None):
    method = "GET" if body is None else "POST"
    return loopback.request(method, f"{site.url}/api/v1/{route}", body, headers=headers)


def test_the_read_token_reads_every_route_and_changes_nothing(tmp_path):
    with serve(tmp_path) as site:
        routes = [route for service in site.server.services for route in service.routes()]
        for route in [r for r in routes if isinstance(r, web.RouteDef) and "/api/" in r.path]:
            status = loopback.request(route.method, site.url + route.path, headers=READER).status
            assert status in ((200, 400, 404) if route.method == "GET" else (403,)), route.path
        assert call(site, "whoami", READER).json() == {"user": None, "may_write": False}
        assert call(site, "whoami", {}).json() == {"user": None, "may_write": False}
        assert call(site, "whoami", WRITER).json() == {"user": None, "may_write": True}


def test_a_read_token_that_could_write_is_refused(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    http = HttpSettings(read_token=Secret(file=str(tmp_path / "token")))
    with pytest.raises(UserError, match="is the same as"):
        server_token(Settings(state_dir=str(tmp_path), http=http))


@pytest.mark.parametrize(
    ("proxies", "recorded"),
    [((), "claimed"), (("192.0.2.7",), "claimed"), (("127.0.0.0/8",), "ana")],
)
def test_a_name_is_believed_only_from_the_configured_proxy(tmp_path, proxies, recorded):
    named = {"X-User": "ana", "X-Forwarded-For": "192.0.2.7"}
    with serve(tmp_path, user_header="X-User" if proxies else "", trusted_proxies=proxies) as site:
        site.change(lambda: site.timeline.step([gpu(0.0, xids=(119,))]).run(1, [gpu(0.0)]))
        assert call(site, "silences", named, SILENCE).status == 401
        assert call(site, "silences", named | READER, SILENCE).status == 403

        def post(route, body):
            return call(site, route, named | WRITER, body | {"by": "claimed"}).json()

        silence = post("silences", SILENCE)["silence"]
        ended = post("silences/end", {"id": silence["id"]})["silence"]
        assert (ended["by"], ended["ended_by"]) == (recorded, recorded)
        post("ack", {"subject": "n1:0"})
        [group] = site.get("findings", state="resolved", kind="health")["groups"]
        assert group["finding"]["acknowledged_by"] == recorded
        user = call(site, "whoami", named | WRITER).json()["user"]
        assert user == ("ana" if recorded == "ana" else None)


@pytest.mark.parametrize(
    ("http", "cause"),
    [
        ({"user_header": "X-User"}, "set both"),
        ({"user_header": "X-User", "trusted_proxies": ("proxy.example",)}, "write it like"),
    ],
)
def test_half_a_proxy_setting_is_refused(http, cause):
    with pytest.raises(ValueError, match=cause):
        HttpSettings(**http)


def test_another_site_changes_nothing_even_with_the_token(tmp_path):
    with serve(tmp_path, url="https://gpus.example.com/warden") as site:
        for headers, status in (
            ({"Sec-Fetch-Site": "cross-site"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Origin": "http://wiki.example.com"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "same-origin", "Origin": "https://alias.example.com"}, 200),
            ({"Origin": "https://gpus.example.com"}, 200),
            ({"Origin": site.url}, 200),
            ({}, 200),
        ):
            assert call(site, "reclaims/reset-breaker", WRITER | headers, {}).status == status
