"""What the chart makes of its values."""

import json
import re
import tomllib

import pytest
import yaml

from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_schemas import Secret
from tests.deploy.helpers import ALERTS, ROOT
from tests.support.chart import CHART, REQUIRED, Refused, pod_templates, render

EVERY_SHAPE = yaml.safe_load("""
    cluster: 'prod "eu" {{ é }}'
    kafka:
      partitions: 24
      username: "007"
      password: {secret: all, key: kafka}
      ca_file: {secret: authority, key: ca.crt}
    http: {token: {secret: all, key: token}, read_token: {secret: all, key: reader}}
    prices: {prometheus_url: "http://prometheus", prometheus_token: {secret: all, key: prices}}
    alerts:
      pagerduty: {secret: {routing_key: {secret: all, key: pager}}}
      webhook: {chat: {url: {env: CHAT}, kinds: [idle]}}
    history: {memory_mib: 1000000, retention_days: 0.5}
    events: {annotate_pods: false}
    rules:
      real_util_weights: [1, 0.5, 0, 0]
      health: {hot_celsius_by_model: {RTX 4090: 83}}
      policies: [{name: odd, idle_below_ratio: 0, labels: {secret: a, key: b}}]
    reclaim:
      owners: [{api_version: a.example/v1, kind: A, plural: as, field: spec.count, value: 0}]
""")


@pytest.fixture(scope="module")
def objects():
    return render({"settings": EVERY_SHAPE, "monitoring": {"enabled": True}})


def environment(template):
    return {each["name"]: each.get("value") for each in template["spec"]["containers"][0]["env"]}


def test_settings_of_every_shape_reach_the_loader_as_they_were_written(objects, tmp_path):
    path = tmp_path / "gpuwarden.toml"
    path.write_text(objects["ConfigMap", "gpuwarden-settings"]["data"][path.name])
    settings = load_settings(path, env={})
    assert settings.cluster == 'prod "eu" {{ é }}'
    assert (settings.kafka.partitions, settings.kafka.username) == (24, "007")
    assert settings.kafka.ca_file == "/var/run/secrets/gpuwarden/authority/ca.crt"
    assert settings.alerts.pagerduty["secret"].routing_key.file.endswith("/all/pager")
    assert settings.alerts.webhook["chat"].url == Secret(env="CHAT")
    assert (settings.history.memory_mib, settings.history.retention_days) == (1_000_000, 0.5)
    assert settings.events.annotate_pods is False
    assert settings.rules.real_util_weights == (1, 0.5, 0, 0)
    assert settings.rules.health.hot_celsius_by_model == {"RTX 4090": 83}
    assert settings.rules.policies[0].labels == {"secret": "a", "key": "b"}
    assert repr(settings.reclaim.owners[0].value) == "0"


def test_each_pod_gets_only_the_keys_of_secrets_that_it_needs(objects):
    def keys(template):
        volumes = template["spec"]["volumes"]
        sources = [s for each in volumes for s in each.get("projected", {}).get("sources", ())]
        return {item["key"] for source in sources for item in source["secret"]["items"]}

    assert {name: keys(template) for name, template in pod_templates(objects).items()} == {
        "agent": {"kafka", "ca.crt"},
        "worker": {"kafka", "ca.crt"},
        "cluster-agent": {"kafka", "ca.crt", "prices"},
        "server": {"kafka", "ca.crt", "token", "reader", "pager"},
    }


def test_only_the_server_and_the_cluster_agent_can_call_kubernetes(objects):
    specs = {name: template["spec"] for name, template in pod_templates(objects).items()}
    with_token = {name for name, spec in specs.items() if spec["automountServiceAccountToken"]}
    assert with_token == {"server", "cluster-agent"}


def test_a_new_threshold_restarts_no_agent_and_a_new_price_restarts_nothing():
    def restarted(before, after):
        before, after = pod_templates(render(before)), pod_templates(render(after))
        return {name for name in before if before[name] != after[name]}

    threshold = {"settings": {"rules": {"idle_below_ratio": 0.1}}}
    assert restarted({}, threshold) == {"worker", "server", "cluster-agent"}
    assert "agent" in restarted({}, {"settings": {"agent": {"interval_seconds": 5}}})
    assert restarted({"priceFile": "# Old."}, {"priceFile": "# New."}) == set()


def test_sys_admin_comes_only_with_its_value(objects):
    def capabilities(found):
        [container] = pod_templates(found)["agent"]["spec"]["containers"]
        assert "privileged" not in container["securityContext"]
        assert "nvidia.com/gpu" not in container["resources"]["limits"]
        return container["securityContext"]["capabilities"]

    assert capabilities(objects) == {"drop": ["ALL"]}
    assert "NVIDIA_MIG_MONITOR_DEVICES" not in environment(pod_templates(objects)["agent"])
    assert capabilities(render({"agent": {"sysAdmin": True}}))["add"] == ["SYS_ADMIN"]


def test_the_kernel_log_comes_with_the_privilege_that_opens_it():
    [container] = pod_templates(render({"agent": {"kernelLog": True}}))["agent"]["spec"][
        "containers"
    ]

    security = container["securityContext"]
    assert (security["privileged"], security["allowPrivilegeEscalation"]) == (True, True)
    assert "/dev/kmsg" in [mount["mountPath"] for mount in container["volumeMounts"]]


@pytest.mark.parametrize(
    ("ipv6", "address", "url"),
    [
        (False, "192.0.2.7", "http://192.0.2.7:9400/metrics"),
        (True, "2001:db8::7", "http://[2001:db8::7]:9400/metrics"),
    ],
)
def test_by_default_an_agent_looks_for_the_exporter_on_its_own_node(ipv6, address, url):
    env = environment(pod_templates(render({"ipv6": ipv6}))["agent"])
    name = "GPUWARDEN_SOURCES__EXPORTER_URL"
    assert list(env).index("HOST_IP") < list(env).index(name)  # Or it would not be expanded.
    expanded = {name: env[name].replace("$(HOST_IP)", address)}
    assert load_settings(env=expanded).sources.exporter_url == url


def test_the_charts_copies_of_defaults_and_versions_are_the_codes():
    defaults, objects = Settings(), render({"settings": {"reclaim": {"mode": "enforce"}}})
    volumes = pod_templates(objects)["agent"]["spec"]["volumes"]
    [folder] = (volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume)
    assert f"{folder}/kubelet.sock" == defaults.agent.kubelet_socket
    role = objects["Role", "gpuwarden-server.default"]
    assert role["metadata"]["namespace"] == defaults.reclaim.lease_namespace
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_operator_gets_the_shipped_rules_and_keeps_the_workloads_labels(objects):
    assert objects["PrometheusRule", "gpuwarden-metrics"]["spec"] == yaml.safe_load(
        ALERTS.read_text()
    )
    [endpoint] = objects["ServiceMonitor", "gpuwarden-metrics"]["spec"]["endpoints"]
    assert endpoint["honorLabels"] is True


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("workers.replicas=3", "workers"),
        ("agent.sysadmin=true", "sysadmin"),
        ("server.replicas=3", "replicas"),
        ("server.resources.limit.memory=1Gi", "limit"),
        ("settings.reclaim.mode=enforced", "mode"),
        ("settings.rules.window_second=60", "window_second"),
        ("settings.kafka.partitions=0", "partitions"),
        ("settings.kafka.ca_file.secret=without-a-key", "ca_file"),
        ("settings.alerts.pagerduty.oncall.min_severity=critical", "routing_key"),
        ("settings.agent.node=one-name-for-all", "node"),
        ("settings.state_dir=/tmp", "state_dir"),
        ("image.repository=", "No image is published"),
        ("settings.kafka.bootstrap=", "Set settings.kafka.bootstrap"),
    ],
)
def test_a_wrong_value_is_refused_by_name(given, named):
    with pytest.raises(Refused, match=re.escape(named)):
        render(flags=(*REQUIRED, f"--set={given}"))


def test_a_secret_in_the_values_is_refused_and_not_repeated():
    with pytest.raises(Refused, match="password") as refusal:
        render({"settings": {"kafka": {"password": "made-up-for-this-test"}}})
    assert "made-up" not in str(refusal.value)


def test_values_added_since_the_first_release_are_optional_for_reuse_values():
    schema = json.loads((CHART / "values.schema.json").read_text())
    agent = schema["definitions"]["Agent"]
    assert set(agent["required"]) == {"resources", "runtimeClassName", "sysAdmin"}
    assert set(schema["required"]) == {
        *("image", "settings", "priceFile", "ownerResources", "ipv6", "monitoring"),
        *("agent", "clusterAgent", "worker", "server"),
    }


def test_two_servers_run_on_different_nodes_with_a_volume_each_and_one_token():
    server = {"replicas": 2, "volume": {"existingClaim": "mine"}}
    with pytest.raises(Refused, match="the same token"):
        render({"server": server})
    settings = {"http": {"token": {"secret": "api", "key": "token"}}}
    objects, claims = render({"server": server, "settings": settings}), []
    for name in ("gpuwarden-server", "gpuwarden-second"):
        pod = objects["StatefulSet", name]["spec"]["template"]
        labels, spec = pod["metadata"]["labels"].items(), pod["spec"]
        rules = spec["affinity"]["podAntiAffinity"]
        (apart,) = rules["requiredDuringSchedulingIgnoredDuringExecution"]
        assert apart["labelSelector"]["matchLabels"].items() <= labels
        assert objects["Service", "gpuwarden-server"]["spec"]["selector"].items() <= labels
        claims += [v["persistentVolumeClaim"] for v in spec["volumes"] if v["name"] == "state"]
    assert claims == [{"claimName": "mine"}, {"claimName": "gpuwarden-second"}]
    assert ("PersistentVolumeClaim", "gpuwarden-second") in objects
