"""The heartbeat and `backup` through real daemons and Kafka."""

import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.messages import gpu, pod, sample


@pytest.fixture
def switch():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.paths.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_only_the_leader_beats_and_a_standby_starts_from_its_backup(stack, switch, tmp_path):
    stack.create_topics()
    stack.set(alerts__heartbeat_url=f"{switch.url}/first")
    _, first = stack.up("stream", "serve")

    def flows(until):
        def step():
            at_ms = int(time.time() * 1000)
            stack.publish([sample(at_ms, [gpu(0.5, pod(f"pod-{at_ms}"))])])
            return until()

        stack.wait(step)

    flows(lambda: "/first" in switch.paths)
    done = stack.cli("backup", archive := tmp_path / "copy.tar")
    assert done.returncode == 0, done.stderr
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path / "second", filter="tar")
    stack.set(state_dir=tmp_path / "second", alerts__heartbeat_url=f"{switch.url}/second")
    stack.up("serve")
    beats = len(switch.paths)
    flows(lambda: len(switch.paths) > beats)
    assert set(switch.paths) == {"/first"}

    first.kill()
    flows(lambda: "/second" in switch.paths)
