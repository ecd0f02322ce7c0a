"""The commands' HTTP client, against a server that misbehaves in set ways."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuwarden_cli.client.server import Client, ServerUnreachable
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_common.errors import UserError
from tests.support.processes import free_port


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({"/missing?": 404, "/moved?": 302}.get(self.path, 200))
        self.send_header("Location", "/")
        self.send_header("Content-Length", "99" if self.path.startswith("/cut") else "2")
        self.end_headers()
        self.wfile.write(b"{}")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWARDEN_STATE_DIR", str(tmp_path))
    return load_settings(None)


@pytest.fixture
def client(settings):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Client(settings, f"127.0.0.1:{server.server_port}")
        server.shutdown()


def test_loopback_requests_skip_the_proxy(client, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert client.get("/", dict) == {}


def test_a_redirect_is_followed(client):
    assert client.get("/moved", dict) == {}


def test_a_download_that_is_cut_short_is_an_error(client, tmp_path):
    with pytest.raises(UserError, match="did not finish its response"):
        client.download("/cut", tmp_path / "export")


def test_another_kind_of_server_is_named_as_the_cause(client):
    with pytest.raises(UserError, match=r"answered 404\. Check that --server"):
        client.get("/missing", dict)


@pytest.mark.parametrize("address", ["127.0.0.1:port", "ftp://127.0.0.1", "http://[::1"])
def test_a_malformed_address_gets_a_message(settings, address):
    with pytest.raises(ServerUnreachable, match="name one with --server"):
        Client(settings, address).get("/", dict)


def test_the_http_library_is_not_loaded_until_a_request_is_made():
    script = "import sys, gpuwarden_cli.commands.cost; print('httpx2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
