"""What the server and the cluster agent need from files, secrets and other services."""

import os
import shutil
from collections.abc import Iterator

from gpuwarden_agent.prices.karpenter import KarpenterPrices
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check, Status
from gpuwarden_common.errors import UserError
from gpuwarden_common.settings import Section
from gpuwarden_common.text import counted
from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.receivers.email import failure_cause
from gpuwarden_sinks.alerts.receivers.http import is_http_url

_FREE_GIB_MIN = 1
_ROUTING_KEY_LENGTH = 32


async def check_state(settings: Settings) -> list[Check]:
    path = settings.state_path.absolute()
    existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        status: Status = "problem" if settings.state_dir else "warning"
        detail = f"Cannot write in {path}, which `serve` and `run` need. Set state_dir."
        return [Check("server", "state folder", status, detail)]
    free_gib = shutil.disk_usage(existing).free / 2**30
    detail = f"{path} is writable, with {free_gib:,.1f} GiB free."
    if free_gib < _FREE_GIB_MIN:
        return [Check("server", "state folder", "warning", f"{detail} Make room for history.")]
    return [Check("server", "state folder", "ok", detail)]


async def check_alerts(settings: Settings) -> list[Check]:
    mail = [await _mail_check(name, settings) for name in settings.alerts.email]
    if names := settings.alerts.receivers:
        detail = f"Set, and not contacted: {', '.join(names)}."
        if mail:
            detail = f"Set, and sent nothing: {', '.join(names)}."
        return [Check("server", "alerts", "ok", detail), *mail]
    detail = "Nobody is paged. Add a receiver, such as [alerts.pagerduty.oncall]."
    return [Check("server", "alerts", "note", detail), *mail]


async def _mail_check(name: str, settings: Settings) -> Check:
    """Connect and log in, but send nothing."""
    from aiosmtplib import SMTPException

    email, subject = settings.alerts.email[name], f"alerts.email.{name}"
    try:
        async with email.client():
            pass
    except (SMTPException, OSError, UserError) as error:
        return Check(
            "server", subject, "problem", f"Cannot use {email.host}: {failure_cause(error)}."
        )
    if not email.to and settings.owners.email != name:
        detail = f'It works, but mails nobody. Set its `to`, or owners.email = "{name}".'
        return Check("server", subject, "warning", detail)
    done = "Logged in to" if email.password else "Connected to"
    return Check("server", subject, "ok", f"{done} {email.host}. No mail was sent.")


async def check_secrets(settings: Settings) -> list[Check]:
    return [_secret_check(name, secret) for name, secret in _secrets(settings, "")]


def _secret_check(name: str, secret: Secret) -> Check:
    try:
        value = secret.reveal()
    except UserError as error:
        return Check("secrets", name, "problem", str(error))
    if name.endswith(".routing_key") and len(value) != _ROUTING_KEY_LENGTH:
        detail = "It does not have 32 characters. Use the service's Events API v2 integration key."
        return Check("secrets", name, "problem", detail)
    if name.startswith("alerts.webhook.") and not is_http_url(value):
        return Check("secrets", name, "problem", "It is not a URL. Put the webhook's URL there.")
    return Check("secrets", name, "ok", "Readable.")


def _secrets(value: object, name: str) -> Iterator[tuple[str, Secret]]:
    if isinstance(value, Secret):
        yield name.removeprefix("."), value
    elif isinstance(value, Section):
        for field in value.__struct_fields__:
            yield from _secrets(getattr(value, field), f"{name}.{field}")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(item, f"{name}.{key}")


async def check_karpenter(settings: Settings) -> list[Check]:
    karpenter = KarpenterPrices(settings.prices)
    if not karpenter.wanted:
        return []
    await karpenter.refresh()
    if karpenter.problem:
        detail = f"Cannot read them: {karpenter.problem}. Check {karpenter.setting}."
        return [Check("prices", "Karpenter", "problem", detail)]
    return [Check("prices", "Karpenter", "ok", f"{counted(len(karpenter.prices), 'price')}.")]
