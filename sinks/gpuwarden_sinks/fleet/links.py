"""Addresses of dashboard pages, below the server's public URL."""

from urllib.parse import urlencode

from gpuwarden_schemas import DeviceState, Finding, Workload
from gpuwarden_sinks.fleet.kinds import KINDS


def node_page(cluster: str, node: str) -> str:
    return "/#/node?" + urlencode({"cluster": cluster, "node": node})


def device_page(cluster: str, node: str, device: DeviceState) -> str:
    """Return the node's page with this device chosen."""
    key = f"{node}/{device.uuid}/{'' if device.instance is None else device.instance}"
    return f"{node_page(cluster, node)}&{urlencode({'device': key})}"


def workload_page(cluster: str, workload: Workload) -> str:
    names = {"namespace": workload.namespace, "kind": workload.kind, "name": workload.name}
    return "/#/workload?" + urlencode({"cluster": cluster, **names})


def incident_page(id_: str) -> str:
    return "/#/incident?" + urlencode({"id": id_})


def finding_page(finding: Finding) -> str:
    """Return the page that best explains a finding."""
    kind = KINDS[finding.kind]
    if kind.page:
        return kind.page
    if kind.is_about_workload and finding.workload is not None:
        return workload_page(finding.cluster, finding.workload)
    return "/" if finding.node is None else node_page(finding.cluster, finding.node)
