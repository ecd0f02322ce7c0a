"""A thread for library calls that may never return."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class CallThread:
    """Runs one call at a time, and refuses more while it is stuck, so that nothing piles up.

    It is a daemon thread, because an executor's would keep the process from ever exiting.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._latest: Future[Any] | None = None
        Thread(target=self._serve, name=name, daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    async def call(self, function: Callable[[], T], timeout_seconds: float) -> T:
        """Raise TimeoutError if the call takes too long, or an earlier one still does."""
        if self.busy:
            raise TimeoutError
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._latest = future
        self._calls.put((function, future))
        async with asyncio.timeout(timeout_seconds):
            return await asyncio.wrap_future(future)

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
