"""The Helm chart, rendered, and its ServiceAccounts on a real API server.

objects = render({"settings": {"reclaim": {"mode": "enforce"}}})  # By (kind, name).
kubeconfig = chart_account(kubernetes, "server", reclaim={"mode": "enforce"})
"""

import functools
import hashlib
import json
import subprocess
from pathlib import Path

import yaml

from tests.support.processes import eventually
from tests.support.programs import program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"
REQUIRED = ("--set=image.repository=gpuwarden", "--set=settings.kafka.bootstrap=127.0.0.1:1")

_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
_RIGHTS = {
    "ClusterRole": f"{_RBAC}/clusterroles",
    "ClusterRoleBinding": f"{_RBAC}/clusterrolebindings",
    "Role": _RBAC + "/namespaces/{namespace}/roles",
    "RoleBinding": _RBAC + "/namespaces/{namespace}/rolebindings",
    "ValidatingAdmissionPolicy": f"{_ADMISSION}/validatingadmissionpolicies",
    "ValidatingAdmissionPolicyBinding": f"{_ADMISSION}/validatingadmissionpolicybindings",
}


class Refused(Exception):
    """Helm's complaint."""


def render(values=None, *, release="gpuwarden", flags=REQUIRED):
    command = [program("helm"), "template", release, CHART, "--namespace=default", "--values=-"]
    done = subprocess.run(
        [*command, "--kube-version=1.34.0", *flags],
        input=json.dumps(values or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Refused(done.stderr)
    found = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def pod_templates(objects):
    """By component. Of the agent's two, it is the one for nodes without the operator's label."""
    plain = (each for (_, name), each in objects.items() if not name.endswith("-agent-operator"))
    templates = (each.get("spec", {}).get("template") for each in plain)
    return {each["spec"]["containers"][0]["name"]: each for each in templates if each}


def chart_account(kubernetes, component, **settings):
    """Return a kubeconfig with the rights that the chart gives a component under these settings."""
    return _account(kubernetes, component, json.dumps(settings, sort_keys=True))


@functools.cache
def _account(kubernetes, component, settings):
    release = f"gpuwarden-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"
    objects = render({"settings": json.loads(settings)}, release=release)
    account = pod_templates(objects)[component]["spec"]["serviceAccountName"]
    for (kind, name), body in objects.items():
        if kind in _RIGHTS and name.endswith(f"{account}.default"):
            answer = kubernetes.request("POST", _RIGHTS[kind].format(**body["metadata"]), body)
            assert answer.status == 201, answer.text
    for (kind, name), body in objects.items():
        if kind in ("ClusterRole", "Role") and name == f"{account}.default" and body["rules"]:
            _wait_until_granted(kubernetes, account, body)
    return kubernetes.kubeconfig_for("default", account)


def _wait_until_granted(kubernetes, account, role):
    rule = role["rules"][0]
    asked = {
        "group": rule["apiGroups"][0],
        "resource": rule["resources"][0],
        "verb": rule["verbs"][0],
        "name": rule.get("resourceNames", [""])[0],
        "namespace": role["metadata"].get("namespace", ""),
    }
    spec = {"user": f"system:serviceaccount:default:{account}", "resourceAttributes": asked}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: kubernetes.request("POST", path, {"spec": spec}).json()["status"]["allowed"])
