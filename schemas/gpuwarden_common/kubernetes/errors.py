"""How a call to Kubernetes can fail. Importing this does not load the client library."""

from collections.abc import Collection

from gpuwarden_common.errors import UserError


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
