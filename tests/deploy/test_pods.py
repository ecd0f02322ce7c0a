"""The chart's four containers as local processes, on a Kafka with the Strimzi example's ACLs."""

import json
import re
from contextlib import ExitStack

import pytest
from aiokafka.conn import create_conn
from aiokafka.protocol.admin import CreateAclsRequest

from tests.deploy.helpers import alert_rules, documents, metrics_in
from tests.support import loopback
from tests.support.chart import REQUIRED, chart_account, pod_templates, render
from tests.support.gpus.node import Gpus
from tests.support.kafka import SCRAM_PASSWORD, Kafka, read_topic
from tests.support.pod_resources import PodResources
from tests.support.processes import Daemon, eventually, run_cli
from tests.support.stack import metric

TOKEN = "a-token-for-tests"
AUTHORIZER = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",  # The plain listener, which gpuwarden is not given.
}
# Kafka's wire protocol numbers these.
ACL_CODES = {"topic": 2, "group": 3, "literal": 3, "prefix": 4, "allow": 3}
ACL_CODES |= {"Read": 3, "Write": 4, "Create": 5, "Delete": 6, "Describe": 8}


async def grant_the_examples_acls(kafka):
    [user] = (each for each in documents("examples/strimzi.yaml") if each["kind"] == "KafkaUser")
    host, port = kafka.bootstrap.split(":")
    connection = await create_conn(host, int(port))
    for acl in user["spec"]["authorization"]["acls"]:
        resource = acl["resource"]
        for operation in acl["operations"]:
            request = CreateAclsRequest(
                ACL_CODES[resource["type"]],
                resource["name"],
                ACL_CODES[resource["patternType"]],
                f"User:{user['metadata']['name']}",
                "*",
                ACL_CODES[operation],
                ACL_CODES["allow"],
            )
            [(error, _)] = (await connection.send(request)).creation_responses
            assert not error
    connection.close()


def as_process(objects, component, secrets, root, **env):
    """Do a kubelet's work under `root`. Only the address to listen on is changed, to loopback."""
    spec = pod_templates(objects)[component]["spec"]
    [container] = spec["containers"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounts = {
        mount["mountPath"]: volumes[mount["name"]]
        for mount in container["volumeMounts"]
        if not {"hostPath", "emptyDir"} & volumes[mount["name"]].keys()
    }

    def moved(text):
        return re.sub("|".join(mounts), lambda path: f"{root}{path[0]}", text)

    for path, volume in mounts.items():
        files = {}
        if "configMap" in volume:
            files = objects["ConfigMap", volume["configMap"]["name"]]["data"]
        for source in volume.get("projected", {}).get("sources", ()):
            for item in source["secret"]["items"]:
                files[item["path"]] = secrets[source["secret"]["name"], item["key"]]
        for name, text in files.items():
            (file := root / path.lstrip("/") / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(moved(text))

    fields = {"spec.nodeName": "gpu-7", "status.hostIP": "127.0.0.1"}
    for each in container["env"]:
        text = (
            each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        )
        env[each["name"]] = moved(re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], text))
    *arguments, flag, address = container["args"]
    assert (flag, address) == ("--listen", f"0.0.0.0:{container['ports'][0]['containerPort']}")
    return Daemon(*arguments, env=env)


@pytest.fixture
async def secure_kafka():
    with Kafka(secure=True, properties=AUTHORIZER) as kafka:
        await grant_the_examples_acls(kafka)
        yield kafka


@pytest.fixture
def pods(secure_kafka, kubernetes, pagerduty, tmp_path):
    with ExitStack() as stack:
        gpus, kubelet = stack.enter_context(Gpus(2)), stack.enter_context(PodResources())
        kubelet.give("ml/trainer", gpus.uuids[0])
        [values] = documents("examples/strimzi-values.yaml")
        values["priceFile"] = '[[gpu]]\nmodel = "H100"\nusd_per_hour = 2.5\n'
        values["settings"]["kafka"] |= {"bootstrap": secure_kafka.sasl_bootstrap, "partitions": 2}
        pager = {"url": pagerduty.url, "routing_key": {"secret": "ours", "key": "pager"}}
        values["settings"] |= {
            "agent": {"kubelet_socket": kubelet.socket, "interval_seconds": 1},
            "sources": {
                "use": ["dcgm-exporter"],
                "exporter_url": gpus.exporter.url.replace("127.0.0.1", "$(HOST_IP)"),
            },
            "prices": {"karpenter_url": gpus.exporter.url},  # It answers, though with no price.
            "stream": {"checkpoint_seconds": 1, "tick_seconds": 1},
            "http": {"token": {"secret": "ours", "key": "token"}},
            "alerts": {"pagerduty": {"oncall": pager}},
        }
        secrets = {
            ("gpuwarden-cluster-ca-cert", "ca.crt"): secure_kafka.ca_file.read_text(),
            ("gpuwarden", "password"): SCRAM_PASSWORD,
            ("ours", "token"): TOKEN,
            ("ours", "pager"): pagerduty.routing_key,
        }
        objects = render(values, flags=REQUIRED[:1])
        processes = {}
        for name, template in pod_templates(objects).items():
            env = {}
            if template["spec"]["automountServiceAccountToken"]:
                env["GPUWARDEN_KUBERNETES__KUBECONFIG"] = str(chart_account(kubernetes, name))
            processes[name] = as_process(objects, name, secrets, tmp_path / name, **env).start()
            stack.callback(processes[name].kill)
        yield {name: process.wait_ready() for name, process in processes.items()}


def test_the_pods_work_together_and_offer_every_metric_that_an_alert_names(pods, secure_kafka):
    server = pods["server"]
    server.wait_until(lambda: metric(server, "gpuwarden_cost_usd_per_hour") == 5)
    assert metric(server, "gpuwarden_namespace_devices", namespace="ml") == 1
    assert server.get("/api/v1/node?node=gpu-7").status == 200

    def checkpoints_are_trimmed():
        records = read_topic(secure_kafka.bootstrap, "gpuwarden.checkpoints.v1")
        return records and min(record.offset for record in records) > 0

    eventually(checkpoints_are_trimmed, timeout=60, interval=1)

    def acknowledge(token):
        headers = {"Authorization": f"Bearer {token}"}
        body = {"subject": "gpu-7", "by": "test"}
        return loopback.request("POST", f"{server.url}/api/v1/ack", body, headers=headers).status

    assert acknowledge("another") == 401
    assert acknowledge(TOKEN) != 401

    # As the chart's notes advise.
    doctor = run_cli("doctor", "--json", env=pods["agent"].env)
    assert json.loads(doctor.stdout)["ok"], doctor.stdout

    pages = "".join(process.get("/metrics").text for process in pods.values())
    offered = set(re.findall(r"^(gpuwarden_\w+)[ {]", pages, re.MULTILINE))
    named = {name for rule in alert_rules() for name in metrics_in(rule["expr"])}
    assert named - offered == set()

    for name, process in pods.items():
        assert process.stop() == 0, process.log
        assert not re.search("Authoriz|Traceback", process.log), (name, process.log)
