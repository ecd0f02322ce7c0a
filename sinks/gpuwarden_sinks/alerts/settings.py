"""Who is told about which findings."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import FindingKind, Secret, Severity


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        complete = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return complete and text.isprintable() and " " not in text


def _check_plain_url(name: str, url: str) -> None:
    if not is_http_url(url) or "@" in urlsplit(url).netloc:
        raise ValueError(f"{name} must look like https://HOST[:PORT][/PATH], with no password")


class Route(Section, frozen=True, kw_only=True):
    """Which findings a receiver wants. A finding must pass all three tests."""

    min_severity: Annotated[Severity, about("Least severity sent.")] = "warning"
    kinds: Annotated[tuple[FindingKind, ...], about("Kinds of finding sent. Empty: all.")] = ()
    namespaces: Annotated[
        tuple[str, ...],
        about("Namespaces or Slurm accounts, such as `ml-*`. Empty: all, and findings with none."),
    ] = ()


class PagerDutyReceiver(Route, frozen=True, kw_only=True):
    """A PagerDuty service, reached through the Events API v2."""

    routing_key: Annotated[Secret, about("The integration key, of 32 characters.")]
    url: Annotated[str, about("Where events go. EU accounts use events.eu.pagerduty.com.")] = (
        "https://events.pagerduty.com/v2/enqueue"
    )

    def __post_init__(self) -> None:
        _check_plain_url("url", self.url)


class AlertmanagerReceiver(Route, frozen=True, kw_only=True):
    """An Alertmanager, or a cluster of them."""

    urls: Annotated[
        tuple[str, ...], about("Every replica, such as `http://alertmanager-0:9093`.", min_length=1)
    ]
    token: Annotated[Secret | None, about("Bearer token, if a proxy in front asks for one.")] = None
    resend_seconds: Annotated[
        float, about("How often open alerts are sent again.", ge=0.1, le=900)
    ] = 60

    def __post_init__(self) -> None:
        for url in self.urls:
            _check_plain_url("each of urls", url)


class WebhookReceiver(Route, frozen=True, kw_only=True):
    """A Slack-compatible incoming webhook."""

    url: Annotated[Secret, about("The webhook's URL, which is its password too.")]


class AlertSettings(Section, frozen=True):
    """Receivers of alerts, each under a name of your choice, as in `[alerts.pagerduty.oncall]`."""

    settle_seconds: Annotated[
        float,
        about("Wait before a non-critical alert, so that it covers all its GPUs.", ge=0, le=600),
    ] = 5
    pagerduty: Annotated[dict[str, PagerDutyReceiver], about("PagerDuty services, by name.")] = {}
    alertmanager: Annotated[dict[str, AlertmanagerReceiver], about("Alertmanagers, by name.")] = {}
    webhook: Annotated[dict[str, WebhookReceiver], about("Chat webhooks, by name.")] = {}

    def __post_init__(self) -> None:
        for name in (*self.pagerduty, *self.alertmanager, *self.webhook):
            if not re.fullmatch(r"[\w-]{1,63}", name, re.ASCII):
                raise ValueError(f"name the receiver {name!r} with 1 to 63 letters, digits, - or _")

    @property
    def receivers(self) -> dict[str, PagerDutyReceiver | AlertmanagerReceiver | WebhookReceiver]:
        """Every receiver, under a name such as `pagerduty.oncall`."""
        return {
            **{f"pagerduty.{name}": value for name, value in self.pagerduty.items()},
            **{f"alertmanager.{name}": value for name, value in self.alertmanager.items()},
            **{f"webhook.{name}": value for name, value in self.webhook.items()},
        }
