"""Does for the API server what kubelets would do. `Kubernetes` starts one; no container runs.

    kubernetes.client.create(gpu_pod("train", namespace))  # Once bound: Running and Ready.
    kubernetes.client.delete(Pod, "train", namespace=namespace)  # Gone at once.
    kubernetes.finish_pod(namespace, "train", exit_code=137, reason="OOMKilled")

Nodes are kept Ready. A pod or node with the annotation HANDS_OFF is left alone, so that a test can
hold a pod in Pending or Terminating, or let a node go quiet:

    gpu_pod("stuck", namespace, annotations={HANDS_OFF: "true"})
"""

import http.client
import json
import ssl
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any

from tests.support import loopback

HANDS_OFF = "test.gpuwarden/hands-off"

# Every new watch begins with all existing objects, so this is also how often leases are renewed
# and failed patches are retried.
_WATCH_SECONDS = 5
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"

Manifest = dict[str, Any]


class Kubelet:
    def __init__(self, port: int, token: str, tls: ssl.SSLContext) -> None:
        self._address = f"127.0.0.1:{port}"
        self._authorization = {"Authorization": f"Bearer {token}"}
        self._tls = tls
        self._stopped = threading.Event()

    def start(self) -> None:
        for plural, tend in (("pods", self._tend_pod), ("nodes", self._tend_node)):
            threading.Thread(target=self._follow, args=(plural, tend), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _follow(self, plural: str, tend: Callable[[Manifest], None]) -> None:
        while not self._stopped.wait(0.1):
            # Tests stop the API server on purpose.
            with suppress(OSError, http.client.HTTPException, json.JSONDecodeError):
                self._watch(plural, tend)

    def _watch(self, plural: str, tend: Callable[[Manifest], None]) -> None:
        connection = http.client.HTTPSConnection(self._address, timeout=30, context=self._tls)
        with closing(connection):
            path = f"/api/v1/{plural}?watch=true&timeoutSeconds={_WATCH_SECONDS}"
            connection.request("GET", path, headers=self._authorization)
            for line in connection.getresponse():
                event = json.loads(line)
                if self._stopped.is_set() or "type" not in event:
                    return
                if event["type"] not in ("ADDED", "MODIFIED"):
                    continue
                if HANDS_OFF not in event["object"]["metadata"].get("annotations", {}):
                    tend(event["object"])

    def _tend_pod(self, pod: Manifest) -> None:
        metadata = pod["metadata"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if metadata.get("deletionGracePeriodSeconds"):
            # The precondition spares a StatefulSet's replacement, which has the same name.
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self._send("DELETE", path, options)
        elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
            self._patch_status(path, pod, _running_status(pod))

    def _tend_node(self, node: Manifest) -> None:
        name = node["metadata"]["name"]
        conditions = {c["type"]: c["status"] for c in node["status"].get("conditions", ())}
        # "False" is left as it is, because only a test would have set it.
        if conditions.get("Ready", "Unknown") == "Unknown":
            self._patch_status(f"/api/v1/nodes/{name}", node, {"conditions": [ready_condition()]})
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"]}
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": _now()},
        }
        path = f"{_LEASES}/{name}?fieldManager=kubelet"
        self._send("PATCH", path, lease, "application/apply-patch+yaml")

    def _patch_status(self, path: str, seen: Manifest, status: Manifest) -> None:
        # If the object has changed since, the patch is refused and its next event is on the way.
        version = {"resourceVersion": seen["metadata"]["resourceVersion"]}
        patch = {"metadata": version, "status": status}
        self._send("PATCH", f"{path}/status", patch, "application/strategic-merge-patch+json")

    def _send(self, method: str, path: str, body: Manifest, kind: str = "application/json") -> None:
        headers = {**self._authorization, "Content-Type": kind}
        url = f"https://{self._address}{path}"
        loopback.request(method, url, body, headers=headers, tls=self._tls)


def ready_condition() -> Manifest:
    return _condition("Ready", "True") | {"reason": "KubeletReady", "lastHeartbeatTime": _now()}


def finished_status(pod: Manifest, exit_code: int, reason: str | None) -> Manifest:
    terminated = {
        "exitCode": exit_code,
        "reason": reason or ("Error" if exit_code else "Completed"),
        "startedAt": pod["status"].get("startTime"),
        "finishedAt": _now(),
    }
    return {
        "phase": "Failed" if exit_code else "Succeeded",
        "conditions": [_condition(kind, "False") for kind in ("ContainersReady", "Ready")],
        "containerStatuses": _container_statuses(pod, {"terminated": terminated}),
    }


def _running_status(pod: Manifest) -> Manifest:
    kinds = ("Initialized", "ContainersReady", "Ready")
    return {
        "phase": "Running",
        "startTime": _now(),
        "conditions": [_condition(kind, "True") for kind in kinds],
        "containerStatuses": _container_statuses(pod, {"running": {"startedAt": _now()}}),
    }


def _container_statuses(pod: Manifest, state: Manifest) -> list[Manifest]:
    return [
        {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "ready": "running" in state,
            "started": "running" in state,
            "restartCount": 0,
            "state": state,
        }
        for container in pod["spec"]["containers"]
    ]


def _condition(kind: str, status: str) -> Manifest:
    return {"type": kind, "status": status, "lastTransitionTime": _now()}


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
