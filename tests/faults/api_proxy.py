"""A proxy before the API server that holds back the requests that would stop a Deployment."""

import json
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import loopback


@dataclass
class HeldStop:
    """`status` is the API server's answer, which it gives even if the sender has died."""

    forward: threading.Event = field(default_factory=threading.Event)
    status: int | None = None


class ApiProxy(ThreadingHTTPServer):
    """`writes` has the method and path of every request that is not a read."""

    def __init__(self, kubernetes, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = kubernetes.url
        self.tls = ssl.create_default_context(cafile=kubernetes.ca_file)
        self.stops, self.writes = [], []
        config = json.loads(kubernetes.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self.server_port}"}
        self.kubeconfig = folder / f"{self.server_port}.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _relay(self):
        proxy, stop = self.server, HeldStop()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command != "GET":
            proxy.writes.append((self.command, self.path))
        changes = self.command == "PATCH" and "dryRun" not in self.path
        if changes and json.loads(body).get("spec", {}).get("replicas") == 0:
            proxy.stops.append(stop)
            stop.forward.wait()
        headers = {name: self.headers.get(name, "") for name in ("Authorization", "Content-Type")}
        url = proxy.target + self.path
        answer = loopback.request(self.command, url, body or None, headers=headers, tls=proxy.tls)
        stop.status = answer.status
        with suppress(ConnectionError):
            self.send_response(answer.status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer.text.encode())

    do_GET = do_POST = do_PUT = do_PATCH = _relay

    def log_message(self, *_):
        pass
