"""The kubelet's pod-resources service: real gRPC and real protobuf on a Unix socket.

with PodResources() as kubelet:
    kubelet.give("team/trainer", gpus.uuids[0], gpus.uuids[1])
    kubelet.claim("team/notebook", "gpu-2")  # Through DRA.
    daemon("agent", ..., env=kubelet.env)
    kubelet.release("team/trainer")
    kubelet.failure = Status.RESOURCE_EXHAUSTED  # Or set `hangs`, `raw`, or stop() and start().
"""

import asyncio
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Self

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server

# Field numbers of v1.PodResourcesLister. A star marks a repeated field.
_MESSAGES = {
    "Request": {},
    "Response": {"pod_resources": (1, "*Pod")},
    "Pod": {"name": (1, "string"), "namespace": (2, "string"), "containers": (3, "*Container")},
    "Container": {
        "name": (1, "string"),
        "devices": (2, "*Devices"),
        "cpu_ids": (3, "*int64"),
        "dynamic_resources": (5, "*Claim"),
        "from_a_later_version": (900, "int64"),
    },
    "Devices": {"resource_name": (1, "string"), "device_ids": (2, "*string")},
    "Claim": {"claim_name": (2, "string"), "claim_resources": (4, "*Claimed")},
    "Claimed": {
        "cdi_devices": (1, "*Cdi"),
        "driver_name": (2, "string"),
        "device_name": (4, "string"),
    },
    "Cdi": {"name": (1, "string")},
}


def _classes() -> dict[str, type]:
    field_type = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": field_type.TYPE_STRING, "int64": field_type.TYPE_INT64}
    file = descriptor_pb2.FileDescriptorProto(name="pods.proto", package="v1", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, spelled) in fields.items():
            field = message.field.add(name=key, number=number)
            field.label = field.LABEL_REPEATED if "*" in spelled else field.LABEL_OPTIONAL
            field.type = scalars.get(kind := spelled.lstrip("*"), field.TYPE_MESSAGE)
            if kind not in scalars:
                field.type_name = f".v1.{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"v1.{name}"))
        for name in _MESSAGES
    }


_CLASSES = _classes()


class _Encoded(bytes):
    def SerializeToString(self) -> bytes:
        return bytes(self)


class PodResources:
    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gpuwarden-kubelet-"))
        self.socket = str(self._folder / "kubelet.sock")
        self.env = {"GPUWARDEN_AGENT__KUBELET_SOCKET": self.socket}
        self.failure: Status | None = None
        self.hangs = False
        self.raw: bytes | None = None
        self._containers: dict[str, list[dict]] = {"kube-system/dns": [{}]}
        self._thread: threading.Thread | None = None

    def give(self, pod: str, *device_ids: str, resource: str = "nvidia.com/gpu") -> None:
        self._add(pod, {"devices": [{"resource_name": resource, "device_ids": device_ids}]})

    def claim(self, pod: str, device="", driver="gpu.nvidia.com", cdi="", name="c") -> None:
        claimed = {"driver_name": driver, "device_name": device, "cdi_devices": [{"name": cdi}]}
        self._add(pod, {"dynamic_resources": [{"claim_name": name, "claim_resources": [claimed]}]})

    def release(self, pod: str) -> None:
        self._containers = {key: held for key, held in self._containers.items() if key != pod}

    def start(self) -> Self:
        listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(listening),))
        self._thread.start()
        assert listening.wait(60)
        return self

    def stop(self) -> None:
        if self._thread:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._thread = None
            Path(self.socket).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def __mapping__(self) -> dict[str, Handler]:
        handler = Handler(self._list, Cardinality.UNARY_UNARY, _CLASSES["Request"], _Encoded)
        return {"/v1.PodResourcesLister/List": handler}

    def _add(self, pod: str, container: dict) -> None:
        self._containers = self._containers | {pod: [*self._containers.get(pod, ()), container]}

    async def _serve(self, listening: threading.Event) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        self._peers = set()
        server = Server([self])
        await server.start(path=self.socket)
        listening.set()
        await self._stopping.wait()
        server.close()
        for peer in self._peers:
            peer._transport.abort()
        await server.wait_closed()

    async def _list(self, stream) -> None:
        self._peers.add(stream.peer)
        await stream.recv_message()
        while self.hangs:
            await asyncio.sleep(0.05)
        if self.failure:
            raise GRPCError(self.failure)
        extras = {"name": "main", "cpu_ids": [0, 300], "from_a_later_version": -1}
        pods = [
            {
                "namespace": key.partition("/")[0],
                "name": key.partition("/")[2],
                "containers": [extras | container for container in containers],
            }
            for key, containers in self._containers.items()
        ]
        encoded = _CLASSES["Response"](pod_resources=pods).SerializeToString()
        await stream.send_message(_Encoded(encoded if self.raw is None else self.raw))
