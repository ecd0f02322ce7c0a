"""Which node, device and holder the labels of a dcgm-exporter series name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_agent.formats.samples import whole_number
from gpuwarden_common.kubernetes.pods import is_operator_pod
from gpuwarden_common.text import bounded
from gpuwarden_schemas import Holder

_EXPORTER_NAME: Final = re.compile(r"dcgm[-_]?exporter|^nvidia-dcgm")
_NODE_LABELS: Final = ("kubernetes_node", "node", "nodename", "node_name", "k8s_node_name", "host")
_SERIAL_LABELS: Final = ("DCGM_FI_DEV_SERIAL", "DCGM_FI_DEV_BOARD_SERIAL", "dcgm_fi_dev_serial")
_CONTAINER_ID_OR_ADDRESS: Final = re.compile(r"[0-9a-f]{12}|\d+(\.\d+){3}|\[.*\]")
_LOWERED_UUID: Final = re.compile(r"^gpu(?=-[0-9a-f]{8}-)")

_LabelValues = defaultdict[str, str]
"""A label that the series lacks is empty."""


class SeriesLabels(NamedTuple):
    """What a series' labels say. `scraper` is the exporter's own pod, where Prometheus names it.

    With `node_may_change`, `node` is only the exporter's pod, container or address.
    """

    node: str
    uuid: str
    index: int | None = None  # type: ignore[assignment]  # It hides tuple.index.
    model: str = ""
    instance: int | None = None
    profile: str = ""
    minor: int | None = None
    cluster: str = ""
    holder: Holder | None = None
    scraper: str = ""
    node_may_change: bool = False
    serial: str = ""
    bus: str = ""

    @property
    def has_uuid(self) -> bool:
        return self.uuid != f"gpu-{self.index}"


def identify(labels: Mapping[str, str | None]) -> SeriesLabels | None:
    """Return the device of a series, or None if it is not a GPU, such as an NVSwitch."""
    label = defaultdict(str, {name: bounded(value) for name, value in labels.items() if value})
    index = whole_number(label["gpu"])
    uuid = label["UUID"] or label["uuid"] or ("" if index is None else f"gpu-{index}")
    if not uuid:
        return None
    renamed = label["exported_pod"] or label["pod_name"]
    node, node_may_change = _node(label)
    return SeriesLabels(
        cluster=label["cluster"].replace("/", "-"),
        node=node,
        node_may_change=node_may_change,
        uuid=_LOWERED_UUID.sub("GPU", uuid),
        index=index,
        minor=whole_number(label["device"].removeprefix("nvidia")),
        model=label["modelName"] or label["modelname"],
        instance=whole_number(label["GPU_I_ID"] or label["gpu_i_id"]),
        profile=label["GPU_I_PROFILE"] or label["gpu_i_profile"],
        serial=_first(label, _SERIAL_LABELS),
        bus=label["pci_bus_id"],
        holder=_holder(label, renamed or _own_pod(label)),
        scraper=label["pod"] if renamed and renamed != label["pod"] else "",
    )


def _first(label: _LabelValues, names: Iterable[str]) -> str:
    return next((label[name] for name in names if label[name]), "")


def _node(label: _LabelValues) -> tuple[str, bool]:
    """Return the node's name, and whether it may change when the exporter restarts."""
    hostname = label["Hostname"] or label["hostname"]
    # Outside the host's network, an exporter that was not told its node gives its own name.
    is_own = bool(
        _EXPORTER_NAME.search(hostname)
        or _CONTAINER_ID_OR_ADDRESS.fullmatch(hostname)
        or hostname in (label["pod"], label["kubernetes_pod_name"])
    )
    if hostname not in ("", "localhost") and not is_own:
        return hostname, False
    if named := _first(label, _NODE_LABELS):
        return named, False
    if hostname and is_own:
        return hostname, True
    target = re.sub(r":\d+$", "", label["instance"])
    return target or hostname, _CONTAINER_ID_OR_ADDRESS.fullmatch(target) is not None


def _own_pod(label: _LabelValues) -> str:
    """Return the `pod` label, unless Prometheus put the exporter's pod there."""
    pod = label["pod"]
    if _EXPORTER_NAME.search(pod) or _EXPORTER_NAME.search(label["container"]):
        return ""
    # Under any other name, the exporter is still a DaemonSet named like its Service or job.
    daemon_set = pod[:-6] if pod[-6:-5] == "-" else None
    return "" if daemon_set in (label["service"], label["job"].rpartition("/")[2]) else pod


def _holder(label: _LabelValues, pod: str) -> Holder | None:
    if pod and not (_EXPORTER_NAME.search(pod) or is_operator_pod(pod)):
        namespace = _first(label, ("exported_namespace", "pod_namespace", "namespace"))
        uid = label["exported_pod_uid"] or label["pod_uid"]
        return Holder(kind="pod", name=pod, namespace=namespace, uid=uid)
    job = label["hpc_job"]
    return Holder(kind="job", name=job) if job else None


def identify_text(labels: str) -> SeriesLabels | None:
    """Do as `identify`, for the text between a line's braces."""
    try:
        (family,) = text_string_to_metric_families(f"metric{{{labels}}} 0")
        return identify(family.samples[0].labels)
    except (ValueError, IndexError):
        raise ValueError("its labels are malformed") from None
