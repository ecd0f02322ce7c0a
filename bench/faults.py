"""From a stand-in driver's XID, through real agents and the running pipeline, to the page.

with Faults(stack, server) as faults:  # Starts the agents, and waits until they are ready.
    raising = asyncio.create_task(faults.delays_ms(seconds))
    await stack.feed.live(seconds)
    delays_ms = await raising
"""

import asyncio
import random
import time
from contextlib import ExitStack
from pathlib import Path

from gpuwarden_common.xids import REBOOT, RESET
from tests.support import loopback
from tests.support.gpus.node import Gpus
from tests.support.processes import Daemon, eventually_async

# A fifth failing node of a cluster would be paged as a storm, and not by itself.
_NODES = 4
_GPUS = 8
_CLUSTER = "faults"
_CODES = sorted(REBOOT | RESET)


class Faults(ExitStack):
    """Each fault costs PagerDuty two of its 120 events a minute: the page, and its resolution."""

    def __init__(self, stack, server):
        super().__init__()
        self._bootstrap, self._pagerduty = stack.broker.bootstrap, stack.pagerduty
        self._ack_url = f"{server.url}/api/v1/ack"
        token = (Path(stack.state_dir) / "token").read_text().strip()
        self._headers = {"Authorization": f"Bearer {token}"}
        self._nodes = {}

    def __enter__(self):
        with ExitStack() as started:
            for number in range(_NODES):
                name, gpus = f"faulty-{number}", started.enter_context(Gpus(_GPUS))
                env = gpus.env("nvml") | {"NODE_NAME": name, "GPUWARDEN_CLUSTER": _CLUSTER}
                started.enter_context(Daemon("agent", "--kafka", self._bootstrap, env=env))
                self._nodes[name] = gpus
            self.push(started.pop_all())
        return self

    async def delays_ms(self, seconds, count=100):
        """Raise `count` faults at uneven moments over `seconds`, and return each one's delay."""
        chance, started = random.Random(1), time.monotonic()
        moments = [started + (n + chance.random()) * seconds / count for n in range(count)]
        by_node = await asyncio.gather(
            *(self._fail(name, moments[n::_NODES]) for n, name in enumerate(self._nodes))
        )
        return [delay for delays in by_node for delay in delays]

    async def _fail(self, node, moments):
        """A node's faults share one alert while it is open, so each is resolved before the next."""
        delays = []
        for turn, moment in enumerate(moments):
            await asyncio.sleep(moment - time.monotonic())
            code, earlier = _CODES[turn % len(_CODES)], len(self._pagerduty.requests)
            were_open = self._pagerduty.open_alerts
            raised_at = time.monotonic()
            self._nodes[node].xid(turn % _GPUS, code)
            page = await self._page(earlier, f"on {node} is failing: XID {code}")
            assert page.event["dedup_key"] not in were_open, "a fault joined an open alert"
            delays.append((page.at - raised_at) * 1000)
            await self._acknowledge(node, page.event["dedup_key"])
        return delays

    async def _page(self, earlier, words):
        def first():
            for request in self._pagerduty.requests[earlier:]:
                summary = request.event.get("payload", {}).get("summary", "")
                if request.status == 202 and words in summary:
                    return request
            return None

        return await eventually_async(first, 120)

    async def _acknowledge(self, node, key):
        body = {"subject": f"{_CLUSTER}/{node}", "by": "bench"}

        async def sent():
            answer = await asyncio.to_thread(
                loopback.request, "POST", self._ack_url, body, headers=self._headers
            )
            assert answer.status < 300, answer.text
            return answer.json()["sent"]

        # The finding may reach the server before the node's state, which an acknowledgement needs.
        await eventually_async(sent, 120, 0.5)
        await eventually_async(lambda: key not in self._pagerduty.open_alerts, 120)
