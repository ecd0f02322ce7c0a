"""The kinds of owner that can be stopped, and how."""

from collections.abc import Iterable, Iterator

from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.settings import OwnerKind

BUILT_IN = (
    OwnerKind("apps/v1", "Deployment", "deployments", 0, "spec.replicas"),
    OwnerKind("apps/v1", "StatefulSet", "statefulsets", 0, "spec.replicas"),
    OwnerKind("apps/v1", "ReplicaSet", "replicasets", 0, "spec.replicas"),
    OwnerKind("batch/v1", "Job", "jobs", True, "spec.suspend"),
    OwnerKind("batch/v1", "CronJob", "cronjobs", True, "spec.suspend"),
    OwnerKind("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets", True, "spec.suspend"),
    OwnerKind(
        "kubeflow.org/v1", "Notebook", "notebooks", "{now}", annotation="kubeflow-resource-stopped"
    ),
    OwnerKind("kubeflow.org/v1", "PyTorchJob", "pytorchjobs", True, "spec.runPolicy.suspend"),
    OwnerKind("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs", True, "spec.suspend"),
    OwnerKind("ray.io/v1", "RayCluster", "rayclusters", True, "spec.suspend"),
    OwnerKind("ray.io/v1", "RayJob", "rayjobs", True, "spec.suspend"),
    OwnerKind(
        "serving.kserve.io/v1beta1",
        "InferenceService",
        "inferenceservices",
        "true",
        annotation="serving.kserve.io/stop",
    ),
    OwnerKind(
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets", 0, "spec.replicas"
    ),
)
READ_ONLY = {
    ("batch.volcano.sh/v1alpha1", "Job"): "jobs.batch.volcano.sh",
    ("ray.io/v1", "RayService"): "rayservices.ray.io",
}
"""Common owners that name a workload and its team, and are never stopped."""


class OwnerKinds:
    """The built-in kinds, and those of the settings, which override them."""

    def __init__(self, extra: Iterable[OwnerKind] = ()) -> None:
        self._kinds = {(_group(k.api_version), k.kind): k for k in (*BUILT_IN, *extra)}

    def __iter__(self) -> Iterator[OwnerKind]:
        return iter(self._kinds.values())

    def find(self, api_version: str, kind: str) -> OwnerKind | None:
        """The group must match too: Volcano's Job is not the built-in one."""
        return self._kinds.get((_group(api_version), kind))

    def knows(self, workload: Workload) -> bool:
        return is_bare_pod(workload) or self.find(workload.api_version, workload.kind) is not None

    def matching(self, name: str | None) -> list[tuple[str, str]]:
        """Return the API version and kind of each kind with this name. None matches all."""
        kinds = [(k.api_version, k.kind, k.plural) for k in self]
        return [
            (api_version, kind)
            for api_version, kind, plural in (*kinds, ("v1", "Pod", "pods"))
            if name is None or name.lower() in (kind.lower(), plural)
        ]


def cannot_stop(api_version: str, kind: str) -> str:
    return (
        f"gpuwarden cannot stop a {kind} ({api_version}), whether or not it opts in. If one field "
        "or annotation stops that kind, describe it in reclaim.owners."
    )


def is_bare_pod(workload: Workload) -> bool:
    return workload.kind == "Pod" and not _group(workload.api_version)


def _group(api_version: str) -> str:
    return api_version.rpartition("/")[0]
