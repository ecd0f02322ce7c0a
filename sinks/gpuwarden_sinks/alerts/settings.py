"""The `[alerts]` settings, which are also the table of receiver types."""

import re
from typing import Annotated, Final, get_origin, get_type_hints

from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.receivers.alertmanager import Alertmanager, AlertmanagerSettings
from gpuwarden_sinks.alerts.receivers.base import Receiver, ReceiverSettings
from gpuwarden_sinks.alerts.receivers.email import Email, EmailSettings
from gpuwarden_sinks.alerts.receivers.pagerduty import PagerDuty, PagerDutySettings
from gpuwarden_sinks.alerts.receivers.webhook import Webhook, WebhookSettings


class AlertSettings(Section, frozen=True):
    """Receivers of alerts, each under a name of your choice, as in `[alerts.pagerduty.oncall]`."""

    settle_seconds: Annotated[
        float,
        about("Delay before a non-critical alert, so that it covers all its GPUs.", ge=0, le=600),
    ] = 5
    heartbeat_url: Annotated[
        Secret | None, about("A dead man's switch, which is called while samples flow.")
    ] = None

    # One row for each type of receiver: its settings, its class, and a description.
    pagerduty: Annotated[
        dict[str, PagerDutySettings], PagerDuty, about("PagerDuty services, by name.")
    ] = {}
    alertmanager: Annotated[
        dict[str, AlertmanagerSettings], Alertmanager, about("Alertmanagers, by name.")
    ] = {}
    webhook: Annotated[dict[str, WebhookSettings], Webhook, about("Chat webhooks, by name.")] = {}
    email: Annotated[dict[str, EmailSettings], Email, about("Mail servers, by name.")] = {}

    def __post_init__(self) -> None:
        for name in (name for type_ in RECEIVERS for name in getattr(self, type_)):
            if not re.fullmatch(r"[\w-]{1,63}", name, re.ASCII):
                raise ValueError(f"name the receiver {name!r} with 1 to 63 letters, digits, - or _")

    @property
    def receivers(self) -> dict[str, ReceiverSettings]:
        """The settings of each receiver that gets alerts, by a name such as `pagerduty.oncall`."""
        return {
            f"{type_}.{name}": settings
            for type_ in RECEIVERS
            for name, settings in getattr(self, type_).items()
            if settings.addresses(name)
        }


RECEIVERS: Final[dict[str, type[Receiver]]] = {
    type_: row.__metadata__[0]
    for type_, row in get_type_hints(AlertSettings, include_extras=True).items()
    if get_origin(getattr(row, "__origin__", None)) is dict
}
"""The class of each type of receiver, read from the rows above."""
