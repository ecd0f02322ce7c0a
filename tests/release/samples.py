"""Where the samples are, and the receivers to which their alerts were delivered."""

import json
import lzma
import shutil
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.processes import eventually_async

V1 = Path(__file__).with_name("v1")

# A stored alert belongs to its receiver's URL, so this port cannot be chosen freely.
_PORT = 7411
_URL = f"http://127.0.0.1:{_PORT}"
RUN_ENV = {
    "GPUWARDEN_SOURCES__USE": '["nvml"]',
    "GPUWARDEN_AGENT__NODE": "local",
    "GPUWARDEN_ALERTS__SETTLE_SECONDS": "0",
    "GPUWARDEN_ALERTS__PAGERDUTY__ONCALL__URL": f"{_URL}/pagerduty",
    "GPUWARDEN_ALERTS__PAGERDUTY__ONCALL__ROUTING_KEY": "0" * 32,
    "GPUWARDEN_ALERTS__PAGERDUTY__ONCALL__MIN_SEVERITY": "critical",
    "GPUWARDEN_ALERTS__ALERTMANAGER__MAIN__URLS": f'["{_URL}"]',
    "GPUWARDEN_ALERTS__ALERTMANAGER__MAIN__MIN_SEVERITY": "critical",
    "GPUWARDEN_ALERTS__WEBHOOK__CHAT__URL": f"{_URL}/webhook",
    "GPUWARDEN_ALERTS__WEBHOOK__CHAT__MIN_SEVERITY": "critical",
}


def read_json(name):
    return json.loads((V1 / name).read_bytes())


def unpack(folder, *names):
    """Copy samples into a folder, because opening one may change it."""
    for name in names:
        if (V1 / name).exists():
            shutil.copyfile(V1 / name, folder / name)
        else:
            (folder / name).write_bytes(lzma.decompress((V1 / f"{name}.xz").read_bytes()))


def assert_includes(found, stored, place=""):
    """Today's answer may have more keys, and other words for people."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"summary", "reason"}:
            assert_includes(found[key], stored[key], f"{place}.{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), place
        for one, other in zip(found, stored, strict=True):
            assert_includes(one, other, f"{place}[]")
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored), place


@asynccontextmanager
async def receivers():
    """Listen as all three receivers, and yield the bodies that each has been sent."""
    bodies = {"pagerduty": [], "alerts": [], "webhook": []}

    async def receive(request):
        name = request.path.rpartition("/")[2]
        body = await request.json()
        bodies[name] += body if isinstance(body, list) else [body]
        return web.json_response({}, status=202 if name == "pagerduty" else 200)

    async def listen():
        with suppress(OSError):  # Another run of these tests may have the port for a moment.
            await web.TCPSite(runner, "127.0.0.1", _PORT).start()
            return True

    app = web.Application()
    app.router.add_post("/{path:.*}", receive)
    await (runner := web.AppRunner(app)).setup()
    try:
        await eventually_async(listen, 120)
        yield bodies
    finally:
        await runner.cleanup()
