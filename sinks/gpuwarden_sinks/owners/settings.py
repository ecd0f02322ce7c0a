"""The `[owners]` settings."""

from typing import Annotated

from gpuwarden_common.settings import Section, about
from gpuwarden_sinks.alerts.receivers.base import ReceiverSettings
from gpuwarden_sinks.alerts.receivers.email import is_mail_address
from gpuwarden_sinks.alerts.settings import AlertSettings


class OwnerSettings(Section, frozen=True):
    """How the owners of workloads are told. Without `email` or `webhooks`, they are not."""

    email: Annotated[str, about("The name of the `[alerts.email.NAME]` that mails owners.")] = ""
    domains: Annotated[
        tuple[str, ...], about("The only domains that owners may be mailed in, each in full.")
    ] = ()
    slurm_address: Annotated[
        str, about("A Slurm user's address, such as `{user}@example.com`.")
    ] = ""
    webhooks: Annotated[
        tuple[str, ...], about("The names of the `[alerts.webhook.NAME]` that owners may choose.")
    ] = ()
    interval_seconds: Annotated[
        float,
        about("The least time between two messages about waste to one owner.", ge=0, le=86_400),
    ] = 14_400

    def __post_init__(self) -> None:
        if bool(self.email) != bool(self.domains):
            raise ValueError("set both email and domains, or neither")
        for domain in self.domains:
            if not is_mail_address(f"user@{domain}"):
                raise ValueError(f"write the domain {domain!r} in full, like example.com")
        # A user's name may itself be an address, as it is with some directories.
        example = self.slurm_address.replace("{user}", "user")
        if self.slurm_address not in ("", "{user}") and not self.allows(example):
            raise ValueError("write slurm_address like {user}@example.com, in one of the domains")

    def allows(self, address: str) -> bool:
        domain = address.partition("@")[2].lower()
        return is_mail_address(address) and domain in map(str.lower, self.domains)

    def receivers(self, alerts: AlertSettings) -> dict[str, ReceiverSettings]:
        """Return the settings of the receivers that reach owners, or raise ValueError."""
        named = [("email", self.email), *(("webhook", name) for name in self.webhooks)]
        found = {}
        for type_, name in named if self.email else named[1:]:
            if name not in getattr(alerts, type_):
                raise ValueError(f"[owners] names {name!r}, so add [alerts.{type_}.{name}]")
            found[f"{type_}.{name}"] = getattr(alerts, type_)[name]
        return found
