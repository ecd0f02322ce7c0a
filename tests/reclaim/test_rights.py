"""The doctor and the chart agree with the table of reclaimable owner kinds."""

import re
from pathlib import Path

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.schedulers import check_kubernetes
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_sinks.reclaim.owners import OwnerKinds
from gpuwarden_sinks.reclaim.settings import OwnerKind, ReclaimSettings
from tests.support.job_kinds import KUEUE, install


def test_the_chart_grants_rights_on_every_built_in_kind():
    template = (Path(__file__).parents[2] / "deploy/chart/templates/_rights.tpl").read_text()
    listed = re.search(r'define "gpuwarden.stoppable" -}}([^{]*)', template)[1].split()
    assert sorted(listed) == sorted(kind.resource for kind in OwnerKinds())


async def test_the_doctor_checks_every_kind_that_is_installed(kubernetes, namespace):
    absent = OwnerKind("absent.example.com/v1", "Ghost", "ghosts", True, "spec.suspend")
    kubernetes.install_crd("ray.io", "v1", "RayService")
    install(kubernetes, KUEUE, "Workload")
    settings = Settings(
        kubernetes=KubernetesSettings(str(kubernetes.kubeconfig_for(namespace, "default"))),
        reclaim=ReclaimSettings(mode="enforce", owners=(absent,)),
    )
    details = {check.subject: check.detail for check in await check_kubernetes(settings)}
    assert "get cronjobs.batch" in details["owners"]
    assert "patch cronjobs.batch" in details["reclaiming"]
    assert "get rayservices.ray.io" in details["owners"]
    assert "cannot stop a RayService" in details["RayService"]
    assert "patch workloads.kueue.x-k8s.io" in details["Kueue"]
    assert "ghosts" not in details["reclaiming"]
