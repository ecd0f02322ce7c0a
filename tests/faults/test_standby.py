"""Two servers share one store, and one of them delivers."""

import pytest
from aiokafka.protocol.admin import CreateAclsRequest

from gpuwarden_common.kafka import server_group
from gpuwarden_common.times import HOUR_MS
from gpuwarden_sinks.server.store import FILE_NAME, Store
from gpuwarden_sinks.silences.models import ROUTE as SILENCES
from gpuwarden_sinks.silences.models import Silence
from tests.faults.servers import TOKEN, Servers, fail_gpu, leads, post, triggers
from tests.faults.story import END_MS
from tests.support.kafka import Kafka
from tests.support.stack import Stack, metric


def silenced(server):
    return {(each["name"], each["by"]) for each in server.get(SILENCES).json()["active"]}


def incidents(server):
    return server.get("/api/v1/incidents").json()["incidents"]


def store_a_silence(folder, node):
    """Leave a file that was never shared, as `run` and the release do."""
    folder.mkdir()
    silence = Silence(
        id=node, scope="node", name=node, cluster="", reason="Repair", by="ops",
        created_at_ms=END_MS, until_ms=END_MS + 9 * HOUR_MS,
    )  # fmt: skip
    store = Store(folder / FILE_NAME)
    store.table("silences", Silence).put(node, silence)
    store.close()


def test_a_standby_takes_commands_and_takes_over_from_a_paused_leader(stack, pagerduty):
    stack.set(http__token=TOKEN).page(pagerduty).up("stream")
    servers = Servers(stack)
    store_a_silence(servers.folder("a"), "from-a")
    store_a_silence(servers.folder("b"), "from-b")
    first = servers.start("a")
    stack.wait(lambda: leads(first))
    second = servers.start("b")
    asked = {"scope": "node", "name": "quiet", "hours": 1, "reason": "Repair", "by": "ada"}
    assert post(second, SILENCES, asked).status == 200
    assert ("quiet", "ada") in silenced(second)
    assert post(second, SILENCES, asked | {"hours": 0}).status == 400
    all_three = {("from-a", "ops"), ("from-b", "ops"), ("quiet", "ada")}
    stack.wait(lambda: silenced(first) == silenced(second) == all_three)

    fail_gpu(stack, "n1")
    stack.wait(lambda: "delivered" in first.log and incidents(first) == incidents(second) != [])
    assert post(first, SILENCES, asked).status == 200  # Its answer follows all earlier writes.
    first.pause()
    fail_gpu(stack, "quiet")
    fail_gpu(stack, "n2")
    stack.wait(lambda: len(pagerduty.open_alerts) == 2)
    first.resume()
    stack.wait(lambda: "no longer leads" in first.log and len(incidents(first)) == 3)
    assert (leads(first), leads(second)) == (False, True)

    assert second.stop() == 0
    stack.wait(lambda: leads(first))
    assert post(first, "/api/v1/ack", {"subject": "n2", "by": "ada"}).status == 200
    fail_gpu(stack, "n3")
    stack.wait(lambda: len(triggers(pagerduty)) >= 3 and len(pagerduty.open_alerts) == 2)
    assert list(triggers(pagerduty).values()) == [1, 1, 1]


@pytest.mark.long
def test_without_the_topic_a_server_pages_alone_and_shares_its_state_later(stack, pagerduty):
    stack.set(http__token=TOKEN).page(pagerduty).up("stream")
    stack.admin(lambda admin: admin.delete_topics([stack.topic("server")]))
    servers = Servers(stack)
    first = servers.start("a")
    fail_gpu(stack, "n1")
    stack.wait(lambda: "delivered" in first.log)
    assert metric(first, "gpuwarden_server_unshared") == 1
    assert f"The topic {stack.topic('server')} is missing" in first.log
    assert stack.topic("server") in stack.cli("doctor").stdout

    stack.create_topics()
    stack.wait(lambda: metric(first, "gpuwarden_server_unshared") == 0)
    second = servers.start("b")
    first.kill()
    fail_gpu(stack, "n2")
    stack.wait(lambda: len(pagerduty.open_alerts) == 2 and leads(second))
    assert list(triggers(pagerduty).values()) == [1, 1]


def deny_group(stack, group):
    # Kafka's wire protocol numbers these.
    group_type, literal, all_operations, deny = 3, 3, 2, 2
    acl = CreateAclsRequest(group_type, group, literal, "User:*", "*", all_operations, deny)
    [(error, _)] = stack.admin(lambda admin: admin._send_request(acl)).creation_responses
    assert not error


@pytest.mark.long
def test_a_server_that_is_denied_the_group_pages_from_its_file_and_says_so(tmp_path, pagerduty):
    authorizer = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    with Kafka(properties=authorizer) as kafka, Stack(kafka.bootstrap, tmp_path) as stack:
        stack.page(pagerduty).set(cluster="lab").up("stream")
        group = server_group(stack.prefix, "lab")
        deny_group(stack, group)
        (server,) = stack.up("serve")
        fail_gpu(stack, "n1")
        stack.wait(
            lambda: "delivered" in server.log and metric(server, "gpuwarden_server_unshared")
        )
        assert "This server pages from its own file" in server.log
        assert f"Kafka denies the group {group}" in server.log
        assert f"Kafka denies the group {group}" in " ".join(stack.cli("doctor").stdout.split())

        assert server.stop() == 0
        fail_gpu(stack, "n2")
        server.start().wait_ready()
        stack.wait(lambda: len(pagerduty.open_alerts) == 2)
        stack.wait(lambda: metric(server, "gpuwarden_server_unshared"))
        fail_gpu(stack, "n3")
        stack.wait(lambda: len(pagerduty.open_alerts) == 3)
        assert list(triggers(pagerduty).values()) == [1, 1, 1]
