import asyncio
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
from prometheus_client import CollectorRegistry

from gpuwarden_cli.daemons.runtime import serving
from gpuwarden_sinks.fragmentation.service import FragmentationService
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import Store


class Served:
    def __init__(self, part, url, session):
        self.part = part
        self.url = url
        self._session = session

    async def call(self, path, body=None):
        """Return the status and the answer. With a body, it is a POST."""
        content = {"data" if isinstance(body, bytes) else "json": body}
        method = "GET" if body is None else "POST"
        async with self._session.request(method, self.url + path, **content) as answer:
            is_json = answer.content_type == "application/json"
            return answer.status, await (answer.json() if is_json else answer.text())


@pytest.fixture
async def serve(tmp_path):
    """`await serve(fleet, settings)` runs the fragmentation part behind real HTTP."""

    async def stop(task):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def start(fleet, settings):
        context = ServerContext("default", fleet, Store(), CollectorRegistry(), tmp_path, "", None)
        part = FragmentationService(context, settings)
        listening = serving("127.0.0.1:0", context.registry, lambda: None, part.routes())
        url = await stack.enter_async_context(listening)
        stack.push_async_callback(stop, asyncio.create_task(part.run()))
        return Served(part, url, await stack.enter_async_context(aiohttp.ClientSession()))

    async with AsyncExitStack() as stack:
        yield start
