"""Which services a server gets."""

import pytest

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.server import Server
from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_sinks.events.settings import EventSettings
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.simulated import SimulatedCluster


def service_names(folder, simulated=None, **settings):
    settings = Settings(state_dir=str(folder), **settings)
    server = Server(settings, Fleet(lambda: 0), None, simulated=simulated)
    return {service.name for service in server.services}


def test_a_simulation_has_no_way_to_send(tmp_path):
    cluster = SimulatedCluster(lambda: 0, lambda *_: None)
    names = service_names(tmp_path, cluster, kubernetes=KubernetesSettings(kubeconfig="a"))
    assert not names & {"alerts", "events"}


def test_events_need_a_cluster_and_can_be_turned_off(tmp_path, kubernetes):
    reach = KubernetesSettings(kubeconfig=str(kubernetes.kubeconfig))
    off = EventSettings(enabled=False)
    assert {"alerts", "events"} <= service_names(tmp_path / "on", kubernetes=reach)
    assert "events" not in service_names(tmp_path / "no-cluster")
    assert "events" not in service_names(tmp_path / "off", kubernetes=reach, events=off)


def test_enforcing_with_no_cluster_is_refused_at_the_start(tmp_path):
    with pytest.raises(UserError, match="no Kubernetes to act on"):
        service_names(tmp_path, reclaim=ReclaimSettings(mode="enforce"))


def test_a_server_for_kubernetes_refuses_to_enforce_on_slurm(tmp_path):
    reclaim = ReclaimSettings(mode="enforce", slurm_accounts=("vision",))
    with pytest.raises(UserError, match="cancels no Slurm job"):
        service_names(tmp_path, reclaim=reclaim, kubernetes=KubernetesSettings(kubeconfig="a"))
