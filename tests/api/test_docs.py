import re
from pathlib import Path

from prometheus_client import CollectorRegistry

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.state_folder import StateFolder
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings, FragmentationSettings
from tests.support.dashboard import Site
from tests.support.messages import Timeline

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def test_the_page_lists_exactly_the_routes_that_a_server_has(tmp_path):
    with_extender = FragmentationSettings(extender=ExtenderSettings(enabled=True))
    with Site(Timeline(), tmp_path, fragmentation=with_extender) as site:
        # `run` and `serve` add this service, which the demo lacks.
        folder = StateFolder(Settings(), site.server.history, CollectorRegistry())
        routes = [route for each in (*site.server.services, folder) for route in each.routes()]
    served = {(route.method, route.path) for route in routes if "/v1/" in route.path}
    assert set(re.findall(r"^\| `(GET|POST) (/\S*/v1/\S+)`", PAGE.read_text(), re.M)) == served
