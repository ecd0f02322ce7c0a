"""A whole server over a Timeline, listening from a thread so that a browser can call it.

with Site(Timeline(), tmp_path) as site:
    site.change(lambda: site.timeline.run(minutes=30, gpus=[gpu(0.0, pod("hog"))]))
    assert site.get("status")["totals"]["idle"] == 1
"""

import asyncio
import threading
from contextlib import AsyncExitStack
from urllib.parse import urlencode

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.server import Server
from tests.support import loopback
from tests.support.processes import free_port, run_cli

TOKEN = "a-token-for-tests"


class Site:
    def __init__(self, timeline, folder, **settings):
        self.timeline = timeline
        self.state_dir = folder
        self._settings = Settings(state_dir=str(folder), **settings)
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
        env = {"GPUWARDEN_STATE_DIR": self._settings.state_dir, **env}
        return run_cli(*args, "--server", self.url, env=env)

    def change(self, action):
        """Run `action` between two requests."""

        async def act():
            action()

        self._call(act())

    def store_history(self):
        self._call(self.server.history.flush())

    def step_reclaimer(self):
        self._call(self.server.reclaimer.step())

    def close_history(self):
        """Let commands open the file, as they can once a server has stopped."""
        self._call(self.server.history._history.close())

    def start_listening(self):
        listening = self.server.listening(self._address, lambda: None)
        self._call(self._listening.enter_async_context(listening))

    def stop_listening(self):
        self._call(self._listening.aclose())

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listening = AsyncExitStack()
        self.change(self._build)
        self.start_listening()
        return self

    def __exit__(self, *_):
        self.stop_listening()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _build(self):
        async def acknowledge(command):
            self.timeline.feed(command)

        self.server = Server(self._settings, self.timeline.fleet, acknowledge)
        self.timeline.pipeline.on_usage.append(self.server.history.add)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)
