"""A real control plane: etcd, API server, controller manager and scheduler, with RBAC enforced.

Tests share one cluster. Each keeps to its own `namespace` and to the nodes that it makes with
`add_node`; both are removed afterwards. tests.support.manifests builds the workloads, and
tests.support.kubelet makes their pods run.

    def test_something(kubernetes, namespace, add_node, daemon):
        node = add_node(gpus=4, labels={"nvidia.com/gpu.product": "Tesla-T4"})  # Its name.
        kubernetes.client.create(gpu_deployment("serve", namespace, replicas=2))  # lightkube
        pods = kubernetes.running_pods(namespace, count=2)
        Notebook = kubernetes.install_crd("kubeflow.org", "v1", "Notebook")
        daemon("serve", env={"KUBECONFIG": str(kubernetes.kubeconfig)})  # As an administrator.
        limited = kubernetes.kubeconfig_for(namespace, "reader")  # As a ServiceAccount.
        kubernetes.helm("install", "gpuwarden", chart, "--namespace", namespace)

A test that disturbs the control plane takes a cluster of its own:

    with Kubernetes() as cluster:
        namespace = cluster.create_namespace()
        cluster.add_node("a", gpus=8, pool=namespace)
        cluster.restart_scheduler(extenders=[{"urlPrefix": url, "filterVerb": "filter"}])
        cluster.stop_api_server()
        cluster.start_api_server()
"""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lightkube import Client, KubeConfig
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Pod

from tests.support import loopback, manifests
from tests.support.certificates import Authority
from tests.support.kubelet import Kubelet, Manifest, finished_status
from tests.support.processes import Process, eventually, free_port
from tests.support.programs import program


class Kubernetes:
    def __init__(self, *, api_server_flags: Sequence[str] = ()) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gpuwarden-kubernetes-"))
        authority = Authority(self._folder / "tls")
        self.ca_file = authority.ca_file
        self._serving = authority.issue("control-plane")
        self._signing = authority.issue("service-accounts")
        self._tls = ssl.create_default_context(cafile=self.ca_file)
        self._port, self._scheduler_port = free_port(), free_port()
        self._etcd_url = f"http://127.0.0.1:{free_port()}"
        self.url = f"https://127.0.0.1:{self._port}"
        self.token = secrets.token_hex(16)
        self.kubeconfig = self._write_kubeconfig(self.token, "default")
        self.client = Client(KubeConfig.from_file(self.kubeconfig), field_manager="tests")

        self.etcd = self._etcd()
        self.api_server = self._api_server(api_server_flags)
        self.controller_manager = self._controller_manager()
        self.scheduler = self._scheduler()
        self._kubelet = Kubelet(self._port, self.token, self._tls)

    def start(self) -> Self:
        self.etcd.start()
        self.etcd.wait_until(lambda: loopback.request("GET", f"{self._etcd_url}/health"))
        self.start_api_server()
        self.controller_manager.start()
        self.restart_scheduler()
        self._kubelet.start()
        self._wait_for_default_account("default")
        return self

    def close(self) -> None:
        self._kubelet.stop()
        for process in (self.scheduler, self.controller_manager, self.api_server, self.etcd):
            process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop_api_server(self) -> None:
        """Cut every connection at once. The address and all objects survive."""
        self.api_server.kill()

    def start_api_server(self) -> None:
        self.api_server.start()
        self.api_server.wait_until(lambda: self.request("GET", "/readyz").status == 200)

    def restart_scheduler(self, **configuration: object) -> None:
        """Takes fields of a KubeSchedulerConfiguration, such as `extenders` and `profiles`."""
        self.scheduler.kill()
        configuration |= {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig)},
            "leaderElection": {"leaderElect": False},
        }
        (self._folder / "scheduler.json").write_text(json.dumps(configuration))
        url = f"https://127.0.0.1:{self._scheduler_port}/readyz"
        self.scheduler.start()
        self.scheduler.wait_until(lambda: loopback.request("GET", url, tls=self._tls).status == 200)

    def request(self, method: str, path: str, body: object = None) -> loopback.Response:
        """Call the API as an administrator, and return any status. A PATCH is a merge patch."""
        headers = {"Authorization": f"Bearer {self.token}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        return loopback.request(method, self.url + path, body, headers=headers, tls=self._tls)

    def _call(self, method: str, path: str, body: object = None, *, allow: int = 0) -> Manifest:
        response = self.request(method, path, body)
        assert response.status < 300 or response.status == allow, f"{path}: {response.text}"
        return response.json()

    def kubeconfig_for(self, namespace: str, service_account: str) -> Path:
        """Credentials of a ServiceAccount, which is created (with no rights) if it is absent."""
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self._call("POST", accounts, {"metadata": {"name": service_account}}, allow=409)
        lifetime = {"spec": {"expirationSeconds": 86_400}}
        issued = self._call("POST", f"{accounts}/{service_account}/token", lifetime)
        return self._write_kubeconfig(issued["status"]["token"], namespace)

    def helm(self, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run Helm against this cluster, whatever the user's own environment points at."""
        env = {key: value for key, value in os.environ.items() if not key.startswith("HELM_")}
        env |= {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self._folder / "cache")}
        command = [program("helm"), *map(str, args)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    def create_namespace(self, name: str | None = None) -> str:
        name = name or f"test-{secrets.token_hex(4)}"
        self._call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self._wait_for_default_account(name)
        return name

    def delete_namespace(self, name: str) -> None:
        """Its pods go at once, so that the next test sees none. The rest follows in seconds."""
        self._call("DELETE", f"/api/v1/namespaces/{name}", allow=404)
        self._call("DELETE", f"/api/v1/namespaces/{name}/pods?gracePeriodSeconds=0", allow=404)

    def add_node(
        self,
        name: str,
        gpus: int = 8,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        *,
        resources: Mapping[str, str] | None = None,
        pool: str | None = None,
    ) -> str:
        """Add a Ready node and return its name. `pool` is the namespace whose pods select it."""
        labels = {**({manifests.POOL: pool} if pool else {}), **(labels or {})}
        self.client.create(manifests.gpu_node(name, gpus, labels, annotations, resources))
        return name

    def delete_node(self, name: str) -> None:
        self._call("DELETE", f"/api/v1/nodes/{name}", allow=404)

    def running_pods(
        self, namespace: str, count: int = 1, labels: Mapping[str, str] | None = None
    ) -> list[Pod]:
        """Wait until exactly `count` pods run and are not being deleted, and return them."""
        running: list[Pod] = []

        def settled() -> bool:
            pods = list(self.client.list(Pod, namespace=namespace, labels=labels))
            live = [pod for pod in pods if not pod.metadata.deletionTimestamp]
            running[:] = [pod for pod in live if pod.status.phase == "Running"]
            assert len(running) == count, {pod.metadata.name: pod.status.phase for pod in pods}
            return True

        eventually(settled, timeout=60)
        return running

    def finish_pod(
        self, namespace: str, name: str, exit_code: int = 0, reason: str | None = None
    ) -> None:
        """End a running pod as Succeeded, or as Failed when `exit_code` is not zero."""
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        pod = self._call("GET", path)
        status = finished_status(pod, exit_code, reason)
        self._call("PATCH", f"{path}/status", {"status": status})

    def install_crd(
        self, group: str, version: str, kind: str, plural: str = "", *, scale: bool = False
    ) -> Any:
        """Define a kind that accepts any fields, unless it exists. Return its lightkube class."""
        plural = plural or f"{kind.lower()}s"
        definition = manifests.minimal_crd(group, version, kind, plural, scale=scale)
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self._call("POST", definitions, definition, allow=409)
        eventually(lambda: self._call("GET", f"/apis/{group}/{version}/{plural}"))
        return create_namespaced_resource(group, version, kind, plural)

    def _wait_for_default_account(self, namespace: str) -> None:
        """Pods are refused until the controller manager has made it."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
        self.controller_manager.wait_until(lambda: self._call("GET", path))

    def _write_kubeconfig(self, token: str, namespace: str) -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path = self._folder / f"{secrets.token_hex(4)}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(kubeconfig))
        return path

    def _serving_flags(self, port: int) -> list[str]:
        return [
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={self._serving.cert_file}",
            f"--tls-private-key-file={self._serving.key_file}",
        ]

    def _etcd(self) -> Process:
        peer_url = f"http://127.0.0.1:{free_port()}"
        flags = [
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        ]
        return Process([program("etcd"), *flags])

    def _api_server(self, extra_flags: Sequence[str]) -> Process:
        tokens = self._folder / "tokens.csv"
        tokens.write_text(f"{self.token},admin,admin,system:masters\n")
        flags = [
            *self._serving_flags(self._port),
            f"--etcd-servers={self._etcd_url}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={tokens}",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self._signing.cert_file}",
            f"--service-account-signing-key-file={self._signing.key_file}",
            "--allow-privileged=true",
            # A new node would otherwise repel pods until a controller has looked at it.
            "--disable-admission-plugins=TaintNodesByCondition",
            # With the cache, etcd 3.4 makes watches fail with 504.
            "--watch-cache=false",
        ]
        return Process([program("kube-apiserver"), *flags, *extra_flags])

    def _controller_manager(self) -> Process:
        flags = [
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            f"--service-account-private-key-file={self._signing.key_file}",
            f"--root-ca-file={self.ca_file}",
            f"--flex-volume-plugin-dir={self._folder / 'volume-plugins'}",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ]
        return Process([program("kube-controller-manager"), *flags])

    def _scheduler(self) -> Process:
        config = f"--config={self._folder / 'scheduler.json'}"
        flags = self._serving_flags(self._scheduler_port)
        return Process([program("kube-scheduler"), config, *flags])
