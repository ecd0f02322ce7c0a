"""Every public name of release 1.0 is still offered."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from gpuwarden_sinks.fragmentation.settings import ExtenderSettings, FragmentationSettings
from tests.release.public_names import OFFERED
from tests.release.samples import read_json
from tests.support.dashboard import TOKEN, Site
from tests.support.messages import Timeline

RELEASED = read_json("public-names.json")


@pytest.mark.parametrize("kind", OFFERED)
def test_no_name_is_gone(kind):
    assert not set(RELEASED[kind]) - set(OFFERED[kind]())


def test_no_route_is_gone(tmp_path):
    def methods(path):
        """No route takes PUT, so the server answers with the methods that the path does take."""
        with closing(HTTPConnection(site.url.removeprefix("http://"))) as connection:
            connection.request("PUT", path, headers={"Authorization": f"Bearer {TOKEN}"})
            return connection.getresponse().getheader("Allow", "").split(",")

    with_extender = FragmentationSettings(extender=ExtenderSettings(enabled=True))
    with Site(Timeline(), tmp_path, fragmentation=with_extender) as site:
        routes = [route.split() for route in RELEASED["routes"]]
        assert not [path for method, path in routes if method not in methods(path)]
