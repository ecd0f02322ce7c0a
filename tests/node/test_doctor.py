import asyncio
import json

import pytest

from gpuwarden_agent.kafka.publisher import LosslessPublisher
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import clock_check
from gpuwarden_cli.doctor.kafka import check_kafka
from gpuwarden_cli.doctor.schedulers import check_kubernetes, check_slurm
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_schemas import Acknowledgement
from gpuwarden_sinks.reclaim.owners import READ_ONLY
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from tests.node.helpers import create_topics
from tests.support.gpus.node import Gpus
from tests.support.processes import free_port, run_cli


def statuses(checks):
    return {check.subject: check.status for check in checks}


def test_a_troubled_node_gets_each_cause_and_remedy_and_nobody_is_paged(
    tmp_path, kubelet, pagerduty
):
    (config := tmp_path / "settings.toml").write_text(f"""
        state_dir = "{config}/below-a-file"
        kafka.bootstrap = "127.0.0.1:{free_port()}"
        prices.karpenter_url = "http://127.0.0.1:{free_port()}/metrics"
        [alerts.pagerduty.oncall]
        url = "{pagerduty.url}"
        routing_key = {{ env = "KEY" }}
    """)
    with Gpus(2) as gpus:
        kubelet.give("ml/a", gpus.uuids[0])
        gpus.switch("nvml", works=False)
        env = gpus.env("nvml", "dcgm-exporter") | kubelet.env | {"KEY": "too-short-a-key"}
        done = run_cli("doctor", "--config", config, "--json", env=env)
    report = json.loads(done.stdout)
    checks = {check["subject"]: (check["status"], check["detail"]) for check in report["checks"]}
    for subject, status, words in [
        ("nvml", "note", "driver"),
        ("dcgm-exporter", "ok", "It lacks SM activity"),
        ("ECC", "warning", "add field 311"),
        ("holders", "ok", "From kubelet: 1 held, 1 free"),
        ("prices", "note", "no price for 2 GPUs"),
        ("Karpenter", "problem", "nothing answers"),
        ("brokers", "problem", "connection refused"),
        ("state folder", "problem", "Set state_dir"),
        ("alerts.pagerduty.oncall.routing_key", "problem", "32 characters"),
    ]:
        assert checks[subject][0] == status, checks[subject]
        assert words in checks[subject][1]
    assert (done.returncode, report["ok"], done.stderr) == (1, False, "")
    assert "too-short-a-key" not in done.stdout
    assert pagerduty.requests == []


def test_a_sound_node_passes_and_nothing_is_made(tmp_path, settings, kubelet):
    env = {"GPUWARDEN_STATE_DIR": str(tmp_path / "new"), "GPUWARDEN_KAFKA__PREFIX": settings.prefix}
    with Gpus(2) as gpus:
        env |= gpus.env("nvml") | kubelet.env
        done = run_cli("doctor", "--kafka", settings.bootstrap, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Every reading that the rules use is there." in done.stdout
    assert "Start `gpuwarden stream`" in done.stdout
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("stamp", "status"), [("LogAppendTime", "ok"), ("CreateTime", "warning")])
async def test_the_clock_is_compared_with_a_brokers_stamp(settings, stamp, status):
    await create_topics(settings, configs={"message.timestamp.type": stamp})
    checking = asyncio.create_task(check_kafka(Settings(kafka=settings)))
    async with LosslessPublisher(settings) as publisher:
        while not checking.done():
            await publisher.publish(Acknowledgement(cluster="c", node="n", at_ms=1))
            await publisher.flush()
            await asyncio.wait([checking], timeout=0.1)
    found = statuses(checking.result())
    assert (found["Kafka"], found["telemetry"], found["findings"]) == (status, "ok", "warning")


def test_a_wrong_clock_is_named_with_its_direction():
    assert "3,600 s behind" in clock_check("Kafka", -3600).detail


async def test_kubernetes_rights_are_those_of_the_identity(kubernetes, namespace):
    async def checks(kubeconfig):
        found = await check_kubernetes(Settings(kubernetes=KubernetesSettings(str(kubeconfig))))
        # Other tests may have installed such kinds in the shared cluster, and each gets a note.
        return [check for check in found if check.subject not in {kind for _, kind in READ_ONLY}]

    assert set(statuses(await checks(kubernetes.kubeconfig)).values()) == {"ok"}
    limited = await checks(kubernetes.kubeconfig_for(namespace, "default"))
    assert set(statuses(limited).values()) == {"warning"}
    assert "may not list pods, watch pods" in limited[0].detail


async def test_enforcing_needs_the_one_lease_in_its_own_namespace(kubernetes, namespace):
    kubeconfig = KubernetesSettings(str(kubernetes.kubeconfig_for(namespace, "default")))
    reclaim = ReclaimSettings(mode="enforce", lease_namespace=namespace)

    async def lease():
        checks = await check_kubernetes(Settings(kubernetes=kubeconfig, reclaim=reclaim))
        return next(check for check in checks if check.subject == "lease")

    denied = await lease()
    assert (denied.status, f"a Role in {namespace}" in denied.detail) == ("warning", True)

    rule = {
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "resourceNames": ["gpuwarden-reclaim"],
        "verbs": ["get", "create", "update"],
    }
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": namespace}],
        "roleRef": {"kind": "Role", "name": "lease"},
    }
    for kind, body in (("roles", {"rules": [rule]}), ("rolebindings", binding)):
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/{kind}"
        assert (
            kubernetes.request("POST", path, {"metadata": {"name": "lease"}} | body).status == 201
        )
    async with asyncio.timeout(60):
        while (await lease()).status != "ok":
            await asyncio.sleep(0.2)


async def test_slurm_without_accounting_and_without_a_controller(slurm):
    (slurm.folder / "sacct.txt").unlink()
    assert statuses(await check_slurm(Settings())) == {"controller": "ok", "accounting": "warning"}
    (slurm.folder / "down").touch()
    assert statuses(await check_slurm(Settings())) == {"controller": "problem"}


async def test_reclaiming_slurm_jobs_needs_their_users_addresses(slurm):
    checks = await check_slurm(Settings(reclaim=ReclaimSettings(mode="enforce")))
    assert [c.status for c in checks if "Set owners.slurm_address" in c.detail] == ["warning"]
