"""What the chart lets the server do to nodes, and what the doctor says about it."""

import pytest
from lightkube import ApiError
from lightkube.resources.core_v1 import Node

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.quarantine import scheduler_nodes
from gpuwarden_cli.doctor.schedulers import check_kubernetes
from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.api import NODES, KubernetesApi
from gpuwarden_common.kubernetes.errors import KubernetesError
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from tests.quarantine.world import ALL_STEPS
from tests.support.chart import chart_account, render
from tests.support.processes import eventually_async


@pytest.mark.parametrize(
    ("steps", "writable"),
    [
        ({}, set()),
        ({"condition": True}, {"nodes/status"}),
        ({"cordon": True}, {"nodes"}),
        (ALL_STEPS, {"nodes", "nodes/status", "pods/eviction"}),
    ],
)
def test_each_step_gets_only_its_own_rights(steps, writable):
    settings = {"quarantine": steps, "events": {"enabled": False}}
    role = render({"settings": settings})["ClusterRole", "gpuwarden-server.default"]
    rules = [rule for rule in role["rules"] or () if rule["verbs"] != ["get"]]
    assert {rule["resources"][0] for rule in rules} == writable


async def test_the_policy_confines_the_server_to_its_own_fields(add_node, quarantine_kubeconfig):
    node = add_node()

    async def refused(change):
        try:
            await change
        except (KubernetesError, ApiError) as error:
            return "gpuwarden may change no" in str(error)
        return False

    async with KubernetesSettings(str(quarantine_kubeconfig)).client() as client:
        api = KubernetesApi(client)
        label = {"metadata": {"labels": {"a": "b"}}}
        await eventually_async(lambda: refused(api.merge(NODES, "", node, label, dry_run=True)))
        assert await refused(api.merge(NODES, "", node, {"metadata": {"annotations": {"a": "b"}}}))
        taints = [{"key": "a", "effect": "NoExecute"}]
        assert await refused(api.merge(NODES, "", node, {"spec": {"taints": taints}}))
        assert await refused(api.patch_condition(node, {"type": "Ready", "status": "False"}))
        assert await refused(client.patch(Node.Status, node, label))
        assert await refused(
            client.patch(Node.Status, node, {"status": {"capacity": {"cpu": "1"}}})
        )


async def test_the_doctor_names_the_missing_rights(kubernetes, quarantine_kubeconfig):
    async def checks(kubeconfig):
        settings = Settings(
            kubernetes=KubernetesSettings(str(kubeconfig)),
            quarantine=QuarantineSettings(**ALL_STEPS),
        )
        return [c for c in await check_kubernetes(settings) if c.subject.startswith("quarantine")]

    assert [check.status for check in await checks(quarantine_kubeconfig)] == ["ok", "ok"]
    rights, lease = await checks(chart_account(kubernetes, "server"))
    assert "patch nodes/status, patch nodes, create pods/eviction" in rights.detail
    assert lease.status == "warning"


def test_steps_that_cannot_work_are_refused_at_the_start(monkeypatch):
    on = QuarantineSettings(cordon=True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="no Kubernetes or Slurm"):
        scheduler_nodes(Settings(quarantine=on))
    with pytest.raises(UserError, match="The demo publishes"):
        scheduler_nodes(Settings(cluster="simulated", quarantine=on))
    with pytest.raises(ValueError, match="`drain` needs `cordon`"):
        QuarantineSettings(drain=True)
