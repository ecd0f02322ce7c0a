"""A real worker and server on real Kafka, through kill -9 and a missing topic."""

import json
import time
from urllib.parse import urlencode

from gpuwarden_schemas import INCIDENTS
from tests.incidents.cluster import SPINS, WORKS, free, node
from tests.support.messages import sample
from tests.support.stack import metric


def test_an_incident_is_published_survives_a_kill_and_pages_without_its_topic(stack, pagerduty):
    stack.page(pagerduty).create_topics()
    start_ms = int(time.time() * 1000) - 100_000

    def send(step, nodes):
        at_ms = start_ms + step * 10_000
        stack.publish(sample(at_ms, gpus, name) for name, gpus in nodes.items())

    def listed(**query):
        return server.get(f"/api/v1/incidents?{urlencode(query)}").json()

    def published():
        return {incident.id: incident for incident in stack.messages(INCIDENTS)}

    _, server = stack.up("stream", "serve")
    for step in range(11):
        doing, fault = WORKS if step < 2 else SPINS, {"xids": (74,)} if step == 2 else {}
        send(step, node("n0", doing) | node("n1", doing, gpu3=fault | {"serial": "1650923"}))
    (first,) = stack.wait(lambda: [each for each in published().values() if each.gpus == 8])

    server.kill()
    (server,) = stack.up("serve")
    assert stack.cli("ack", "n1").returncode == 0
    stack.wait(lambda: published()[first.id].resolved_at_ms)
    assert list(published()) == [first.id]
    text = stack.cli("incidents", "n1:3").stdout
    assert all(part in text for part in (first.id, "acknowledged", "Serial number: 1650923"))

    stack.admin(lambda admin: admin.delete_topics([stack.topic("incidents")]))
    send(11, free("n1", gpu0={"xids": (74,)}))
    stack.wait(lambda: "This is a repeat: n1" in json.dumps(pagerduty.accepted))
    stack.wait(lambda: "page as usual, but are not published" in server.log)
    assert stack.topic("incidents") not in stack.admin(lambda admin: admin.list_topics())
    assert "Open incidents" in stack.cli("status").stdout
    assert [
        i["repeats"] for i in json.loads(stack.cli("status", "--json").stdout)["incidents"]
    ] == [1]

    latest = listed(subject="n1", limit=1)
    assert [each["id"] for each in listed(after=latest["next"])["incidents"]] == [first.id]
    assert listed(state="open")["incidents"][0]["repeats"] == 1
    assert server.get(f"/api/v1/incident?id={first.id}").json()["victims"]
    assert server.get("/api/v1/incident?id=none").status == 404
    assert metric(server, "gpuwarden_incidents_opened_total", repeat="true") == 1

    stack.create_topics()
    stack.wait(lambda: latest["incidents"][0]["id"] in published())
