"""Email, against a real SMTP server."""

import pytest

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.server import check_alerts
from gpuwarden_sinks.alerts.receivers.email import EmailSettings
from gpuwarden_sinks.alerts.settings import AlertSettings
from tests.support.mail import MailServer
from tests.support.processes import eventually_async as until
from tests.support.sinks import finding

OPS = ("ops@example.com",)


def failures(server):
    return server.metric("gpuwarden_alert_requests_total", receiver="email.ops", result="failed")


async def doctor(settings):
    return (await check_alerts(Settings(alerts=AlertSettings(email={"ops": settings}))))[1]


@pytest.mark.parametrize("tls", ["starttls", "implicit", "none"])
async def test_an_alert_and_its_end_are_mailed_once_across_a_restart(
    serve, quiet, tmp_path, monkeypatch, tls
):
    async with MailServer(tmp_path, tls) as mail:
        monkeypatch.setenv("SSL_CERT_FILE", str(mail.ca_file))
        email, crit = {"ops": mail.settings(to=OPS)}, finding("health", "critical")
        assert (await doctor(email["ops"])).status == "ok"
        async with serve(crit, email=email) as server:
            await quiet(server)
        async with serve(crit, email=email) as server:
            await quiet(server)
            server.resolve(crit)
            await quiet(server)
    subjects = [each["Subject"] for each in mail.mails]
    assert subjects == ["Critical: health on n1", "Resolved: health on n1"]
    assert mail.recipients == [*OPS, *OPS]
    assert "https://gpus.example/#/node?cluster=default&node=n1" in mail.bodies[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("unknown authority", "certificate is not trusted"),
        ("other name", "certificate is not trusted"),
        ("other name, implicit", "certificate is not trusted"),
        ("no starttls", "STARTTLS"),
        ("password", "refused the login with 535"),
    ],
)
async def test_nothing_is_sent_without_trust_and_doctor_says_why(
    serve, tmp_path, monkeypatch, caplog, fault, cause
):
    tls = {"no starttls": "none", "other name, implicit": "implicit"}.get(fault, "starttls")
    name = "other.test" if "other name" in fault else "127.0.0.1"
    async with MailServer(tmp_path, tls, name) as mail:
        if fault != "unknown authority":
            monkeypatch.setenv("SSL_CERT_FILE", str(mail.ca_file))
        if fault == "password":
            mail.password_file.write_text("hunter3")
        settings = mail.settings(to=OPS, tls="starttls" if tls == "none" else tls)
        async with serve(finding(), email={"ops": settings}) as server:
            await until(lambda: failures(server))
        check = await doctor(settings)
    assert (check.status, mail.attempts) == ("problem", 0)
    assert cause in check.detail
    assert cause in caplog.text
    assert "hunter" not in check.detail + caplog.text


async def test_a_hanging_mail_server_delays_no_page_and_catches_up(serve, mail, chat):
    mail.answering.clear()
    async with serve(finding(), email={"ops": mail.settings(to=OPS)}, **chat.settings) as server:
        await until(lambda: mail.attempts)
        server.open(finding("health", "critical", node="n2"))
        await until(lambda: any("n2" in line for line in chat.lines))
        assert not mail.mails
        mail.answering.set()
        await until(lambda: len(mail.mails) == 2)


async def test_only_a_passing_refusal_is_retried(serve, mail, quiet, caplog):
    mail.rcpt_replies = {"gone@example.com": "550 No such user", OPS[0]: "451 Try later"}
    email = {"ops": mail.settings(to=("gone@example.com", *OPS))}
    async with serve(finding(), email=email) as server:
        await until(lambda: failures(server) and "550 No such user" in caplog.text)
        mail.rcpt_replies = {}
        await quiet(server)
    assert mail.recipients == [*OPS]


@pytest.mark.parametrize(
    "name", ["a\r\nBcc: b@example.org", "=?utf-8?q?a=0D=0ABcc:_b@example.org?=", "é\u2028Bcc: b"]
)
async def test_a_name_adds_no_header(serve, mail, quiet, name):
    async with serve(finding("idle", job=name), email={"ops": mail.settings(to=OPS)}) as server:
        await quiet(server)
    (sent,) = mail.mails
    assert (mail.recipients, sent["Bcc"], len(sent.keys())) == ([*OPS], None, 9)
    assert sent["Subject"].isprintable()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"to": ("a@example.com, b@example.com",)}, "one plain address"),
        ({"sender": "GPUs <gpus@example.com>"}, "one plain address"),
        ({"username": "warden"}, "both username and password"),
        ({"username": "warden", "password": object(), "tls": "none"}, "never sent unencrypted"),
    ],
)
def test_wrong_settings_are_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        EmailSettings(**{"host": "127.0.0.1", "sender": "gpus@example.com"} | fields)
