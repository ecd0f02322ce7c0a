"""Email over SMTP. A message is plain text, and has exactly one recipient."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Final, Literal, Self

from gpuwarden_common.errors import UserError
from gpuwarden_common.settings import about
from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.alert import clip
from gpuwarden_sinks.alerts.receivers.base import (
    DeliveryResult,
    Limits,
    Message,
    Receiver,
    ReceiverSettings,
)
from gpuwarden_sinks.alerts.sent import Address

if TYPE_CHECKING:
    from email.message import EmailMessage

    from aiosmtplib import SMTP

_TIMEOUT_SECONDS: Final = 30
_ALERTS_LISTED_MAX: Final = 20
_PORTS: Final = {"starttls": 587, "implicit": 465, "none": 25}
# This is narrower than the standard, in which quotes, % and ! can route mail to another domain.
_ADDRESS: Final = re.compile(r"(?=.{1,64}@)\w[\w+'-]*(\.[\w+'-]+)*@[\w-]+(\.[\w-]+)*", re.ASCII)


def is_mail_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


class EmailSettings(ReceiverSettings, frozen=True, kw_only=True):
    """A mail server, and who gets alerts through it."""

    host: Annotated[str, about("The SMTP server's name, with no port.", pattern=r"^[\w.-]+$")]
    sender: Annotated[str, about("The address that mail comes from.")]
    to: Annotated[
        tuple[str, ...], about("Who gets the alerts. Leave it empty to mail only owners.")
    ] = ()
    tls: Annotated[
        Literal["starttls", "implicit", "none"], about("How the connection is encrypted.")
    ] = "starttls"
    port: Annotated[int, about("0 means 587, 465 or 25, according to `tls`.", ge=0, le=65535)] = 0
    username: Annotated[str, about("The name to log in with, if the server needs one.")] = ""
    password: Annotated[Secret | None, about("The password to log in with.")] = None

    def __post_init__(self) -> None:
        for address in (self.sender, *self.to):
            if not is_mail_address(address):
                raise ValueError(f"write {address!r} as one plain address, like gpus@example.com")
        if bool(self.username) != bool(self.password):
            raise ValueError("set both username and password, or neither")
        if self.password and self.tls == "none":
            raise ValueError("a password is never sent unencrypted, so turn tls on")

    def addresses(self, name: str) -> list[Address]:
        return [Address(name, url=f"mailto:{each}") for each in self.to]

    def client(self) -> "SMTP":
        """Return a context that connects, checks the certificate and logs in."""
        from aiosmtplib import SMTP

        return SMTP(
            hostname=self.host,
            port=self.port or _PORTS[self.tls],
            use_tls=self.tls == "implicit",
            start_tls=self.tls == "starttls",
            username=self.username or None,
            password=self.password.reveal() if self.password else None,
            timeout=_TIMEOUT_SECONDS,
        )


class Email(Receiver):
    # All that waited for the rate limit goes out as one message.
    limits = Limits(
        window_seconds=60,
        requests_max=6,
        routine_requests_max=2,
        routine_in_flight_max=1,
        batch_max=500,
    )
    closes_superseded = False
    updates_in_place = False
    _settings: EmailSettings

    @classmethod
    def create(cls, address: Address, public_url: str, settings: ReceiverSettings | None) -> Self:
        if not isinstance(settings, EmailSettings):
            raise UserError("This address is no longer in the settings, so it gets no more mail.")
        if settings.password:
            settings.password.reveal()
        receiver = cls(address, public_url, address.url)
        receiver._settings = settings
        return receiver

    async def send(
        self, connection: None, messages: Sequence[Message], now_ms: int
    ) -> DeliveryResult:
        import aiosmtplib

        to = messages[0].alert.recipient or self._url.removeprefix("mailto:")
        mail, sender = self._mail(to, messages), self._settings.sender
        outcome: Literal["missed", "unsure", "refused"] = "missed"
        try:
            async with self._settings.client() as smtp:
                outcome = "unsure"
                await smtp.send_message(mail, sender=sender, recipients=[to])
        except (aiosmtplib.SMTPException, OSError, UserError) as raised:
            error: Exception = raised
            if isinstance(raised, aiosmtplib.SMTPRecipientsRefused):
                error = raised.recipients[0]
            if isinstance(error, aiosmtplib.SMTPResponseException):
                # A refused login or sender is for the operator to fix, so that mail waits.
                about_mail = (aiosmtplib.SMTPRecipientRefused, aiosmtplib.SMTPDataError)
                final = isinstance(error, about_mail) and error.code >= 500
                outcome = "refused" if final else "missed"
            return DeliveryResult(outcome, failure_cause(error))
        return DeliveryResult("delivered")

    def _mail(self, to: str, messages: Sequence[Message]) -> "EmailMessage":
        from email.message import EmailMessage
        from email.utils import formatdate, make_msgid

        ordered = sorted(messages, key=lambda message: message.order)
        first = ordered[0]
        more = f" (and {len(ordered) - 1:,} more)" if ordered[1:] else ""
        sentence = clip(first.alert.summary.partition(". ")[0], 150)
        mail = EmailMessage()
        # The library would decode a name that looks like an encoded word, line breaks included.
        mail["Subject"] = f"{first.heading}: {sentence}{more}".replace("=?", "= ?")
        mail["From"] = f"gpuwarden <{self._settings.sender}>"
        mail["To"] = to
        mail["Date"] = formatdate(usegmt=True)
        mail["Message-ID"] = make_msgid(domain=self._settings.sender.partition("@")[2])
        mail["Auto-Submitted"] = "auto-generated"
        paragraphs = [
            f"{each.heading}: {each.alert.summary}\n{self.link(each.alert.page)}".rstrip()
            for each in ordered[:_ALERTS_LISTED_MAX]
        ]
        if rest := ordered[_ALERTS_LISTED_MAX:]:
            paragraphs.append(f"And {len(rest):,} more. {self.link('/')}".rstrip())
        mail.set_content("\n\n".join(paragraphs), cte="quoted-printable")
        return mail


def failure_cause(error: Exception) -> str:
    """Say why a mail server could not be used, and what to check."""
    import aiosmtplib

    if isinstance(error, aiosmtplib.SMTPAuthenticationError):
        return f"it refused the login with {error.code}; check username and password"
    if isinstance(error, aiosmtplib.SMTPResponseException):
        return f"it answered {error.code} {clip(error.message, 200)}"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its certificate is not trusted for this host; for a private CA, set $SSL_CERT_FILE"
    cause = clip(str(error), 200).rstrip(".")
    return cause if isinstance(error, UserError) else f"{cause}; check host, port and tls"
