import logging

import pytest

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.alerts.receivers.webhook import WebhookSettings
from tests.support.processes import eventually_async as until
from tests.support.sinks import finding

CHAT = {"receiver": "webhook.chat"}


def headings(chat):
    return [line.partition("|")[2].partition(">")[0] for line in chat.lines]


async def test_each_turn_of_an_alert_is_posted_once_across_a_restart(serve, chat):
    async with serve(fault := finding(), **chat.settings) as server:
        await until(lambda: chat.posts)
        server.change(fault, severity="critical")
        await until(
            lambda: server.metric("gpuwarden_alert_requests_total", result="delivered", **CHAT) == 2
        )
    async with serve(
        finding(severity="critical"), other := finding(gpu=1), **chat.settings
    ) as server:
        await until(lambda: len(chat.lines) == 3)
        server.resolve(fault)
        await until(lambda: len(chat.lines) == 4)
        server.change(other, severity="notice")
        await until(lambda: len(chat.lines) == 5)
    withdrawn = "Still open, but no longer sent here"
    assert headings(chat) == ["Warning", "Critical", "Warning", "Resolved", withdrawn]
    assert chat.lines[0].startswith("<https://gpus.example/#/node?cluster=default&node=n1|")


async def test_names_cannot_mention_link_or_format(serve, chat):
    name = "`<!channel> @here <https://evil.example|bank> *b*\n&"
    async with serve(finding("idle", job=name), finding(summary="&" * 999), **chat.settings):
        await until(lambda: len(chat.lines) == 2)
    for line in chat.lines:
        _, inside, after = line.split("`")
        assert not after
        assert not any(bad in inside for bad in ("<", ">", "@here", "://"))
    for block in (block for post in chat.posts for block in post["blocks"]):
        if block["type"] == "section":
            assert block["text"]["type"] == "plain_text"
            assert len(block["text"]["text"]) <= 3000
        else:
            assert not any(bad in block["elements"][0]["text"] for bad in ("<!", "@", "*", "`"))


async def test_a_flood_is_summed_up_with_the_dearest_first(serve, chat):
    found = [finding("idle", job=f"j{n}", cost_usd_per_hour=n + 1.0) for n in range(300)]
    async with serve(*found, **chat.settings):
        await until(lambda: chat.posts)
    assert len(chat.lines) == 9
    assert "$300.00 an hour" in chat.lines[0]
    assert "And 292 more: 292 warning" in chat.lines[-1]


async def test_an_outage_hides_the_url_and_what_came_and_went(serve, chat, caplog):
    caplog.set_level(logging.DEBUG, "gpuwarden_sinks")
    chat.status = 404
    async with serve(brief := finding(), finding(node="stays"), **chat.settings) as server:
        await until(lambda: "it answered 404" in caplog.text)
        server.resolve(brief)
        await until(lambda: server.metric("gpuwarden_alerts_open", **CHAT) == 0)
        chat.status = 200
        await until(lambda: chat.posts)
    (line,) = chat.lines
    assert "stays" in line
    assert "hunter2" not in caplog.text


def test_a_secret_that_is_no_url_is_refused_unshown(serve, secret):
    with pytest.raises(UserError, match="not a URL") as caught:
        serve(webhook={"chat": WebhookSettings(url=secret("url", "hooks/hunter2"))})
    assert "hunter2" not in str(caught.value)
