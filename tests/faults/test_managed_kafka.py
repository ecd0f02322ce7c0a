"""A real broker set up like a managed one: a topic policy, OAUTHBEARER and short sessions."""

import base64
import json
import re
import subprocess
import time
from pathlib import Path

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import why_unreachable
from gpuwarden_schemas import KafkaSettings, Secret
from tests.support.gpus.node import Gpus
from tests.support.kafka import QUICK_JVM, Kafka
from tests.support.programs import kafka_jars, program
from tests.support.stack import Stack, metric

LOGIN = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"


def write_token(path, seconds):
    """Write an unsigned JWT, which Kafka's default validator accepts until it expires."""
    now = time.time()
    parts = ({"alg": "none"}, {"sub": "gpuwarden", "iat": now - 100, "exp": now + seconds})
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
    path.with_suffix(".new").write_bytes(b".".join(encoded) + b".\n")
    path.with_suffix(".new").replace(path)


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    classes, jars = tmp_path_factory.mktemp("policy"), f"{kafka_jars()}/*"
    javac = [program("java"), *QUICK_JVM, "-m", "jdk.compiler/com.sun.tools.javac.Main"]
    source = Path(__file__).with_name("ManagedPolicy.java")
    [clients] = Path(kafka_jars()).glob("kafka-clients-*.jar")
    subprocess.run([*javac, "-cp", clients, "-d", classes, source], check=True)
    properties = {
        "create.topic.policy.class.name": "ManagedPolicy",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
            f'{LOGIN} unsecuredLoginStringClaim_sub="broker";'
        ),
        "connections.max.reauth.ms": 4000,
    }
    jvm = (*QUICK_JVM, "-cp", f"{jars}:{classes}")
    with Kafka(secure=True, properties=properties, jvm_options=jvm) as kafka:
        yield kafka


def test_topics_keep_their_required_settings_when_a_policy_refuses_others(
    managed, tmp_path, caplog
):
    with Stack(managed.bootstrap, tmp_path) as stack:
        stack.create_topics()

        def setting(role, name):
            resource = ConfigResource(ConfigResourceType.TOPIC, stack.topic(role), {name: None})
            [answer] = stack.admin(lambda admin: admin.describe_configs([resource]))
            return [value for entry in answer.resources[0][4] for value in entry[1:2]]

        stack.wait(lambda: setting("telemetry", "message.timestamp.type") == ["LogAppendTime"])
        for role in ("state", "findings", "demand", "incidents"):
            stack.wait(lambda role=role: setting(role, "cleanup.policy") == ["compact"])
        assert setting("checkpoints", "retention.ms") == ["604800000"]
        assert setting("checkpoints", "retention.bytes") == ["-1"]
        assert "created with segment.ms=the default, retention.ms=604800000" in caplog.text

        stack.prefix = "strict"
        with pytest.raises(UserError, match=r"message\.timestamp\.type cannot be set"):
            stack.create_topics()


async def test_the_token_is_read_at_each_login_and_a_refusal_names_it(managed, tmp_path):
    token = tmp_path / "token"
    settings = KafkaSettings(
        bootstrap=managed.sasl_bootstrap,
        ca_file=str(managed.ca_file),
        token=Secret(file=str(token)),
    )
    assert "Cannot read the secret" in await why_unreachable(settings)
    write_token(token, -10)
    assert re.search(r"refused the login.*kafka\.token", await why_unreachable(settings))
    write_token(token, 600)
    assert await why_unreachable(settings) is None


def test_a_token_does_not_go_with_a_password():
    for fields in ({"sasl_mechanism": "OAUTHBEARER"}, {"token": Secret(env="T"), "username": "u"}):
        with pytest.raises(UserError, match=r"Set kafka\.token, and neither"):
            KafkaSettings(**fields).client_options()


@pytest.mark.long
def test_every_daemon_outlives_its_sessions_and_its_first_token(managed, tmp_path):
    write_token(token := tmp_path / "token", 600)
    with Stack(managed.bootstrap, tmp_path) as stack, Gpus(2) as gpus:
        stack.env |= gpus.env("nvml")
        stack.set(kafka__bootstrap=managed.sasl_bootstrap, kafka__ca_file=managed.ca_file)
        stack.set(kafka__token__file=token)
        worker, server, agent = daemons = stack.up("stream", "serve", "agent")
        stack.wait(lambda: metric(server, "gpuwarden_devices") == 2)
        stack.wait(lambda: agent.log.count("SASL session expires") >= 3)
        stack.wait(lambda: "SASL session expires" in worker.log)
        for daemon in daemons:
            assert not re.search(r"kafka\.tls|grant|Traceback", daemon.log), daemon.log

        write_token(token, -10)
        stack.wait(lambda: all("kafka.token has not expired" in each.log for each in daemons))
        write_token(token, 600)
        gpus.resize(3)
        stack.wait(lambda: metric(server, "gpuwarden_devices") == 3)
        assert all(daemon.running for daemon in daemons)
