"""Runs a feed in a process of the lowest priority.

Real agents have machines of their own. Simulating 100,000 GPUs takes up to half a core, which
would otherwise be taken from the worker and the server just when they need it.
"""

import asyncio
import multiprocessing
import os

_FORK = multiprocessing.get_context("fork")
_FOR_EVER_SECONDS = 86_400


class BackgroundFeed:
    """Takes over from `feed`, and publishes live until it is closed. Alarms keep their priority."""

    def __init__(self, feed):
        self.raise_alarm = feed.raise_alarm
        self._gpu_samples = _FORK.RawValue("q", feed.gpu_samples)
        self._requests = _FORK.RawValue("q", feed.requests)
        self._late_ms = _FORK.RawValue("q", 0)
        self._process = _FORK.Process(target=lambda: asyncio.run(self._publish(feed)))
        self._process.start()

    @property
    def gpu_samples(self):
        return self._gpu_samples.value

    @property
    def requests(self):
        return self._requests.value

    def close(self):
        self._process.kill()
        self._process.join()

    async def live(self, seconds):
        """Wait. Return the most that a request was late meanwhile, in milliseconds."""
        self._late_ms.value = 0
        await asyncio.sleep(seconds)
        assert self._process.is_alive(), "the feed has ended"
        return self._late_ms.value

    async def _publish(self, feed):
        def report(late_ms):
            self._gpu_samples.value, self._requests.value = feed.gpu_samples, feed.requests
            self._late_ms.value = max(self._late_ms.value, late_ms)

        os.nice(19)
        feed.connect()
        await feed.live(_FOR_EVER_SECONDS, report)
