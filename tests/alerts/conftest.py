import math
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.receivers.alertmanager import AlertmanagerSettings
from gpuwarden_sinks.alerts.receivers.pagerduty import PagerDutySettings
from gpuwarden_sinks.alerts.receivers.webhook import Webhook, WebhookSettings
from gpuwarden_sinks.alerts.service import Alerts
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.silences.service import Silences
from tests.support.mail import MailServer
from tests.support.processes import eventually_async as until
from tests.support.sinks import Server


@pytest.fixture
def secret(tmp_path):
    def write(name, value):
        (tmp_path / f"{name}.new").write_text(value + "\n")
        return Secret(file=str((tmp_path / f"{name}.new").replace(tmp_path / name)))

    return write


@pytest.fixture
def serve(tmp_path):
    def start(*findings, settle_seconds=0, caught_up=True, **receivers):
        settings = AlertSettings(settle_seconds=settle_seconds, **receivers)

        def build(context):
            silences = Silences(context)
            return [Alerts(context, settings, silences), silences]

        return Server(tmp_path, build, findings, caught_up=caught_up)

    return start


class Chat:
    def __init__(self):
        self.status = 200
        self.posts = []

    @property
    def lines(self):
        return [line for post in self.posts for line in post["text"].splitlines()]

    async def receive(self, request):
        if self.status != 200:
            return web.Response(status=self.status, text=f"Cannot POST {request.path}")
        self.posts.append(await request.json())
        return web.Response(text="ok")


@pytest.fixture
async def chat(secret):
    chat, app = Chat(), web.Application()
    app.router.add_post("/hooks/hunter2", chat.receive)
    async with TestServer(app, host="127.0.0.1") as server:
        url = secret("url", str(server.make_url("/hooks/hunter2")))
        chat.settings = {"webhook": {"chat": WebhookSettings(url=url)}}
        yield chat


class Everyone:
    """One receiver of each type."""

    def __init__(self, pagerduty, alertmanager, chat, secret):
        self.pagerduty, self.alertmanager, self.chat = pagerduty, alertmanager, chat
        key = secret("key", pagerduty.routing_key)
        self.settings = chat.settings | {
            "pagerduty": {"oncall": PagerDutySettings(url=pagerduty.url, routing_key=key)},
            "alertmanager": {"main": AlertmanagerSettings(urls=(alertmanager.url,))},
        }

    def labels(self):
        return sorted((alert["labels"] for alert in self.alertmanager.alerts()), key=str)

    def open(self):
        return len(self.pagerduty.open_alerts), len(self.labels())


@pytest.fixture
def everyone(pagerduty, alertmanager, chat, secret, monkeypatch):
    monkeypatch.setattr(Webhook, "limits", replace(Webhook.limits, window_seconds=0.1))
    return Everyone(pagerduty, alertmanager, chat, secret)


@pytest.fixture
def quiet():
    """Wait until every receiver has been sent all that it is due."""

    async def wait(server):
        schedules = [each.schedule for each in server.services[0]._dispatchers.values()]
        await until(lambda: not any(s.changed or any(s.due(math.inf)) for s in schedules))

    return wait


@pytest.fixture
async def mail(tmp_path, monkeypatch):
    async with MailServer(tmp_path) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(server.ca_file))
        yield server
