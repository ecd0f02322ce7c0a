"""Odd requests get an answer below 500 from every route, and large ones a refusal."""

import json
import re
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import pytest

import gpuwarden_sinks
from gpuwarden_sinks.fragmentation.extender import NODES_MAX
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings
from tests.api.conftest import fill
from tests.support.dashboard import TOKEN, Site
from tests.support.loopback import request
from tests.support.messages import Timeline

ODD = (
    b"",
    b"-1",
    b"0.1",
    b"nan",
    b"1e400",
    b"9" * 400,
    b"\0\x1b",
    b"\xff",
    b"/",
    "²".encode(),
    b"%'",
)
ODD_JSON = (None, "", "\0", "\ud800", "/", "//", "x" * 2000, -1, 1e308, 1e-308, 10**400, [], {})
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
WORKLOAD = {"namespace": "ml", "kind": "Deployment", "name": "hog"}
GOOD_QUERIES = ({}, {"node": "n1"}, WORKLOAD, {"subject": "n1"}, {"q": "hog"})
GOOD_BODIES = (
    {"by": "ops"},
    {"by": "ops", "node": "n1", "cluster": "default"},
    {"by": "ops", "id": "x"},
    {"by": "ops", "subject": "n2:1"},
    {"by": "ops", "workload": "ml/Deployment/hog", "hours": 1},
    {"by": "ops", "scope": "node", "name": "n1", "hours": 1, "reason": "why"},
    {"by": "ops", "hours": 1, **WORKLOAD},
    {"by": "ops", **WORKLOAD},
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    extender = msgspec.convert({"extender": {"enabled": True}}, FragmentationSettings)
    with Site(Timeline(), tmp_path_factory.mktemp("state"), fragmentation=extender) as started:
        started.change(lambda: fill(started.timeline))
        yield started


def paths(site, method):
    routes = [route for service in site.server.services for route in service.routes()]
    return [route.path for route in routes if route.method == method and "{" not in route.path]


def parameters():
    """Every name that a route reads, so that a new one is tried too."""
    sinks = Path(gpuwarden_sinks.__file__).parent
    source = "".join(path.read_text() for path in sinks.rglob("*.py"))
    names = re.findall(r'(?:query\.get(?:all)?\(|query\[|\(request, )"(\w+)"', source)
    return {*names, *re.findall(r"^    (\w+): ", (sinks / "history/requests.py").read_text(), re.M)}


@pytest.mark.parametrize("values", [ODD[6:7], pytest.param(ODD, marks=pytest.mark.long)])
def test_odd_queries(site, values):
    failed, names = {}, sorted(parameters())
    for path in paths(site, "GET"):
        answers = ((q, request("GET", f"{site.url}{path}?{urlencode(q)}")) for q in GOOD_QUERIES)
        good = next((query for query, answer in answers if answer.status == 200), {})
        for query in ({**good, name: value} for name in names for value in values):
            if request("GET", f"{site.url}{path}?{urlencode(query)}").status >= 500:
                failed[path] = query
    assert not failed


def test_odd_bodies(site):
    bodies = [b"", b"\xff", b"[" * 50_000, b'{"x":' + b"[" * 50_000]
    bodies += [good | {name: value} for good in GOOD_BODIES for name in good for value in ODD_JSON]
    failed = {
        path: body
        for path in paths(site, "POST")
        for body in bodies
        if request("POST", site.url + path, body, headers=AUTHORIZED).status >= 500
    }
    assert not failed


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/api/v1/status", {"Host": "localhost:x"}, 400),
        ("/api/v1/status", {"Host": "example", "Authorization": "\xff"}, 401),
        ("/static/%00", {}, 404),
        ("/static/" + "x" * 5000, {}, 404),
    ],
    ids=range(4),
)
def test_odd_headers_and_paths(site, path, headers, status):
    assert request("GET", site.url + path, headers=headers).status == status


def call(quantity="1", containers=1, names=("n1",)):
    container = {"resources": {"limits": {"nvidia.com/gpu": quantity}}}
    pod = {"metadata": {"name": "p"}, "spec": {"containers": [container] * containers}}
    return json.dumps({"Pod": pod, "NodeNames": names}).encode()


@pytest.mark.parametrize("verb", ["filter", "prioritize"])
def test_the_extender_names_its_limits(site, verb):
    def ask(body):
        return request("POST", f"{site.url}/extender/v1/{verb}", body)

    assert ask(call(names=[f"n{number}" for number in range(NODES_MAX)])).status == 200
    assert ask(call(quantity="9" * 1_000_000 + "x")).status == 200
    for body, limit in (
        (call(names=["n"] * 6_000_000), "20,000 nodes"),
        (call(names=["n"] * (NODES_MAX + 1)), "<= 20000"),
        (call(containers=201), "200 containers"),
        (call(quantity="9" * 400), "not a scheduler's request"),
    ):
        answer = ask(body)
        assert (answer.status, limit in answer.text) == (400, True), answer.text


def test_a_large_body_for_the_api_is_refused(site):
    answer = site.post("silences", {"reason": "x" * 70_000})
    assert (answer.status, "65536" in answer.json()["error"]) == (413, True)
