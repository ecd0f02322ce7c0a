"""How a call to Kubernetes can fail. Importing this does not load the client library."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import TypeVar

from gpuwarden_common.errors import UserError

T = TypeVar("T")


class KubernetesError(UserError):
    """A failed request. `status` is the HTTP status, or None if there was no answer.

    `causes` has the reason codes and field names in the answer's `details.causes`.
    """

    def __init__(
        self, message: str, status: int | None = None, causes: Collection[str] = ()
    ) -> None:
        super().__init__(message)
        self.status = status
        self.causes = causes


class Conflict(KubernetesError):
    """Status 409: the object has changed or already exists, so nothing was written."""


class Unavailable(KubernetesError):
    """No answer, 429 or 5xx, so try again later. A write may have happened all the same.

    An eviction that a disruption budget forbids also gets 429.
    """


async def retry_on_conflict(change: Callable[[], Awaitable[T]]) -> T:
    """Repeat a read and its write after a conflict. Never use this to stop a workload."""
    for _ in range(4):
        with suppress(Conflict):
            return await change()
    return await change()
