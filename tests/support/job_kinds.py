"""Definitions of other projects' kinds, with the fields and rules that gpuwarden depends on.

Unknown fields of a spec are dropped, as they are by the real definitions.
"""

from tests.support.manifests import minimal_crd
from tests.support.processes import eventually

KUEUE = "kueue.x-k8s.io/v1beta2"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"

_ANY = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXT, _FLAG, _NUMBER = {"type": "string"}, {"type": "boolean"}, {"type": "integer"}
_FIXED = {"x-kubernetes-validations": [{"rule": "self == oldSelf"}]}
_POD_SET = {"name": _TEXT, "count": _NUMBER | {"default": 1}, "template": _ANY}
_SPECS = {
    "Workload": {
        "active": _FLAG | {"default": True},
        "queueName": _TEXT,
        "priority": _NUMBER,
        "podSets": {
            "type": "array",
            "minItems": 1,
            "maxItems": 18,
            "items": {"type": "object", "properties": _POD_SET},
        },
    },
    "RayJob": {"suspend": _FLAG, "shutdownAfterJobFinishes": _FLAG, "managedBy": _TEXT | _FIXED},
    "TrainJob": {
        "suspend": _FLAG | {"default": False},
        "runtimeRef": {"type": "object", "properties": {"name": _TEXT}} | _FIXED,
    },
}


def install(kubernetes, api_version, kind):
    plural = f"{kind.lower()}s"
    definition = minimal_crd(*api_version.split("/"), kind, plural, scale=False)
    parts = {"spec": {"type": "object", "properties": _SPECS[kind]}, "status": _ANY}
    schema = {"openAPIV3Schema": {"type": "object", "properties": parts}}
    definition["spec"]["versions"][0]["schema"] = schema
    assert kubernetes.request("POST", CRDS, definition).status in (201, 409)
    eventually(lambda: kubernetes.request("GET", f"/apis/{api_version}/{plural}").status == 200)


def conditions(**statuses):
    """A patch of a Workload's status, as in conditions(Admitted="True")."""
    return {"status": {"conditions": [{"type": k, "status": v} for k, v in statuses.items()]}}
