"""How Kueue's Workload objects are read. Each stands for one job in Kueue's queue."""

from typing import Final

from gpuwarden_common.kubernetes.pods import Json

API_VERSIONS: Final = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
RESOURCE: Final = "workloads.kueue.x-k8s.io"
QUEUE_LABEL: Final = "kueue.x-k8s.io/queue-name"
ACTIVE: Final = ("spec", "active")


def is_active(workload: Json) -> bool:
    return workload["spec"].get("active") is not False


def condition(workload: Json, name: str) -> Json:
    conditions = (workload.get("status") or {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == name), {})


def has_condition(workload: Json, name: str) -> bool:
    return condition(workload, name).get("status") == "True"
