"""How an action warns a workload's owner, and learns that the warning arrived."""

from typing import Protocol

from gpuwarden_schemas import Workload


class Notifier(Protocol):
    """A warning is known by its workload and its text. No silence or limit holds it back."""

    def why_unreachable(self, cluster: str, workload: Workload) -> str:
        """Say why this workload's owner cannot be told. Empty means that they can."""

    async def warn(self, cluster: str, workload: Workload, text: str) -> None:
        """Return once the owner's mail server or receiver has accepted the warning.

        Otherwise raise UserError within seconds, and do not send the warning later.
        """

    def was_warned(self, cluster: str, workload: Workload, text: str) -> bool:
        """Whether this warning was delivered, also before a restart."""
