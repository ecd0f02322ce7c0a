"""Several servers on one stack, each with its own disk and its own way to Kafka."""

import socket
import socketserver
import threading
import time
from collections import Counter
from contextlib import suppress

from gpuwarden_common.clock import now_ms
from gpuwarden_sinks.server.replica import LEASE_SECONDS
from tests.support import loopback
from tests.support.messages import gpu, sample
from tests.support.stack import metric

TOKEN = "a-token-for-tests"
_REQUEST_SECONDS = 2
"""The longest that a request and the record of its answer take on a busy machine."""


class Link(socketserver.ThreadingTCPServer):
    """A proxy to one broker. While `up` is clear it holds all bytes back, as a cut network does."""

    daemon_threads = True

    def __init__(self, broker):
        super().__init__(("127.0.0.1", 0), None)
        self._port = int(broker.rpartition(":")[2])
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.up = threading.Event()
        self.up.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as broker:
            threading.Thread(target=self._pump, args=(client, broker), daemon=True).start()
            self._pump(broker, client)

    def _pump(self, source, target):
        # The broker names its own address in its answers, and clients would go there.
        real, own = (b"127.0.0.1" + p.to_bytes(4) for p in (self._port, self.server_address[1]))
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                self.up.wait()
                target.sendall(data.replace(real, own))
            self.up.wait()
            target.shutdown(socket.SHUT_WR)


class Servers:
    def __init__(self, stack):
        self._stack = stack
        self._links = {}
        self._unsure = []
        self.takeover_seconds = []

    def folder(self, name):
        return self._stack.state_dir.with_name(f"state-{name}")

    def start(self, name):
        link = Link(self._stack.bootstrap)
        own = {"STATE_DIR": str(self.folder(name)), "KAFKA__BOOTSTRAP": link.address}
        server = self._stack.start("serve", {f"GPUWARDEN_{k}": v for k, v in own.items()})
        self._links[server] = link
        return server.wait_ready()

    def leader(self):
        (leader,) = self._stack.wait(lambda: [each for each in self._links if leads(each)])
        return leader

    def disturb(self, leader, fault):
        """Return a function that waits for the other server to lead, and then mends the fault."""
        (standby,) = self._links.keys() - {leader}
        link = self._links[leader]
        begin, mend = {
            "kill": (leader.kill, leader.start),
            "pause": (leader.pause, leader.resume),
            "cut": (link.up.clear, link.up.set),
        }[fault]
        standbys = leader.log.count("Standing by") if fault != "kill" else 0
        begin()
        began = time.monotonic()
        # A leader that is cut off from Kafka still sends critical alerts while its lease lasts.
        lease_seconds = LEASE_SECONDS if fault == "cut" else 0
        self._unsure.append((began - _REQUEST_SECONDS, began + lease_seconds + _REQUEST_SECONDS))

        def recover(meanwhile=lambda: None, waiting=self._stack.wait):
            waiting(lambda: leads(standby))
            self.takeover_seconds.append((fault, round(time.monotonic() - began, 1)))
            meanwhile()
            if fault == "pause":
                self._unsure.append((now := time.monotonic(), now + _REQUEST_SECONDS))
            mend()
            leader.wait_until(lambda: leader.log.count("Standing by") > standbys)
            assert not leads(leader.wait_ready())

        return recover

    def was_under_way(self, at):
        """Whether a request that arrived then may be one whose answer a leader could not share."""
        return any(first <= at <= last for first, last in self._unsure)


def leads(server):
    return metric(server, "gpuwarden_server_leader") == 1


def post(server, path, body):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    return loopback.request("POST", server.url + path, body, headers=headers)


def enforcing(stack, kubernetes, namespace):
    """Have an idle workload warned and reclaimed within seconds."""
    return stack.set(
        http__token=TOKEN,
        kafka__partitions=1,
        kubernetes__kubeconfig=kubernetes.kubeconfig,
        cluster_agent__debounce_seconds=0.2,
        rules__window_seconds=10,
        rules__idle_warn_after_seconds=1,
        reclaim__mode="enforce",
        reclaim__grace_seconds=4,
        reclaim__lease_namespace=namespace,
    )


def actions(server, route):
    log = server.get(f"/api/v1/{route}").json()["log"]
    return [entry["action"] for entry in reversed(log) if entry["action"] != "refused"]


def fail_gpu(stack, node):
    stack.publish(
        [
            sample(
                now_ms(),
                [gpu(0.0, uuid=f"GPU-{node}", xids=(79,))],
                node,
            )
        ]
    )


def triggers(pagerduty):
    """Count the requests that would open each alert. A chat would show every one of them."""
    events = (request.event for request in pagerduty.requests)
    return Counter(each["dedup_key"] for each in events if each["event_action"] == "trigger")
