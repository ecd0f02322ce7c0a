"""A real SMTP server on loopback, with TLS and login, that keeps what it accepts."""

import asyncio
import ssl
from email import message_from_bytes, policy

import trustme
from aiosmtpd.smtp import SMTP, AuthResult

from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.receivers.email import EmailSettings


class MailServer:
    """Set `rcpt_replies[address]` or `data_reply` to refuse, and clear `answering` to hang."""

    def __init__(self, folder, tls="starttls", certified="127.0.0.1"):
        self.mails, self.recipients = [], []
        self.rcpt_replies, self.data_reply, self.attempts = {}, None, 0
        self.answering = asyncio.Event()
        self.answering.set()
        self.port, self._tls = 0, tls
        authority = trustme.CA()
        self.ca_file, self.password_file = folder / "mail-ca.pem", folder / "mail-password"
        authority.cert_pem.write_to_path(self.ca_file)
        self.password_file.write_text("hunter2\n")
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(certified).configure_cert(self._context)

    def settings(self, **fields):
        login = {"username": "warden", "password": Secret(file=str(self.password_file))}
        own = {"host": "127.0.0.1", "port": self.port, "sender": "gpus@example.com"}
        return EmailSettings(
            **own | {"tls": self._tls} | (login if self._tls != "none" else {}) | fields
        )

    @property
    def bodies(self):
        return [mail.get_content() for mail in self.mails]

    async def __aenter__(self):
        self._server = await asyncio.get_running_loop().create_server(
            self._session,
            "127.0.0.1",
            self.port,
            ssl=self._context if self._tls == "implicit" else None,
        )
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()

    def _session(self):
        starttls = self._tls == "starttls"
        return SMTP(
            self,
            hostname="mail.test",
            tls_context=self._context if starttls else None,
            require_starttls=starttls,
            auth_require_tls=starttls,
            authenticator=self._authenticate,
        )

    def _authenticate(self, server, session, envelope, mechanism, given):
        right = (given.login, given.password) == (b"warden", b"hunter2")
        return AuthResult(success=right, handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.attempts += 1
        await self.answering.wait()
        if self._tls != "none" and not session.authenticated:
            return "530 Log in first"
        if address in self.rcpt_replies:
            return self.rcpt_replies[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.data_reply:
            return self.data_reply
        self.recipients += envelope.rcpt_tos
        self.mails.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"
