"""The API and the dashboard over a Timeline, served from a thread so that a browser can call it.

timeline = Timeline()
with Site(timeline, tmp_path) as site:
    site.change(lambda: timeline.run(minutes=30, gpus=[gpu(0.0, pod("hog"))]))
    assert site.get("status")["totals"]["idle"] == 1
"""

import asyncio
import threading
from contextlib import AsyncExitStack
from urllib.parse import urlencode

from prometheus_client import CollectorRegistry

from gpuwarden_cli.daemon import serving
from gpuwarden_schemas import Secret
from gpuwarden_sinks.api import parts as api
from gpuwarden_sinks.dashboard import parts as dashboard
from gpuwarden_sinks.history import parts as history
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.server import Context
from gpuwarden_sinks.store import Store
from gpuwarden_stream.engine.settings import Rules
from tests.support import loopback
from tests.support.processes import free_port, run_cli

TOKEN = "a-token-for-tests"


class Site:
    def __init__(self, timeline, folder):
        self.timeline = timeline
        self._folder = folder
        self._address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"
        (folder / "token").write_text(TOKEN)

    def get(self, route, **query):
        response = self.ask(route, **query)
        assert response.status == 200, response.text
        return response.json()

    def ask(self, route, **query):
        return loopback.request("GET", f"{self.url}/api/v1/{route}?{urlencode(query)}")

    def post(self, route, body, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"}
        return loopback.request("POST", f"{self.url}/api/v1/{route}", body, headers=headers)

    def cli(self, *args, **env):
        env = {"GPUWARDEN_STATE_DIR": str(self._folder), **env}
        return run_cli(*args, "--server", self.url, env=env)

    def change(self, action):
        """Run `action` between two requests, and store the history that it makes."""

        async def act():
            action()
            await self._history.flush()

        self._call(act())

    def start_listening(self):
        secret = Secret(file=str(self._folder / "token"))
        server = serving(self._address, CollectorRegistry(), lambda: None, self._routes, secret)
        self._call(self._listening.enter_async_context(server))

    def stop_listening(self):
        self._call(self._listening.aclose())

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listening = AsyncExitStack()
        self._call(self._build())
        self.start_listening()
        return self

    def __exit__(self, *_):
        self.stop_listening()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _build(self):
        async def acknowledge(command):
            self.timeline.feed(command)

        context = Context(
            cluster="default",
            fleet=self.timeline.fleet,
            store=Store(),
            registry=CollectorRegistry(),
            state_dir=self._folder,
            public_url="",
            acknowledge=acknowledge,
        )
        [self._history] = history.build(context, HistorySettings())
        self.timeline.pipeline.on_usage.append(self._history.add)
        parts = [
            self._history,
            Reclaimer(context, ReclaimSettings(), None),
            *api.build(context, Rules()),
            *dashboard.build(),
        ]
        self._routes = [route for part in parts for route in part.routes()]

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)
