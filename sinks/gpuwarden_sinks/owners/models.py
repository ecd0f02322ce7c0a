"""The answer of the route that says who is told about a workload."""

from typing import Final

from msgspec import Struct

ROUTE: Final = "/api/v1/owners/workload"


class Contact(Struct, frozen=True, kw_only=True):
    """`recipient` is a mail address, or `webhook.NAME`. Without one, `reason` says why.

    It is `refused` if the workload names a recipient that the settings do not allow.
    """

    recipient: str = ""
    reason: str = ""
    refused: bool = False
    snoozed: bool = False
