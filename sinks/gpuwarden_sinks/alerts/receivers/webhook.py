"""A Slack-compatible incoming webhook.

Slack shows the blocks, where users' text is `plain_text`. Other chat servers show `text` as
Markdown, where it is inside a code span.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Final, Self

from gpuwarden_common.errors import UserError
from gpuwarden_common.settings import about
from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.alert import clip
from gpuwarden_sinks.alerts.receivers.base import Limits, Message, ReceiverSettings
from gpuwarden_sinks.alerts.receivers.http import HttpReceiver, is_http_url
from gpuwarden_sinks.alerts.sent import Address

_LINES_MAX: Final = 8
# With every character escaped, this still fits the 3,000 that Slack allows a block.
_SUMMARY_LENGTH_MAX: Final = 590
_ZERO_WIDTH_SPACE: Final = "\u200b"
_ESCAPES: Final = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": f"@{_ZERO_WIDTH_SPACE}"}
)


class WebhookSettings(ReceiverSettings, frozen=True, kw_only=True):
    """A Slack-compatible incoming webhook."""

    url: Annotated[Secret, about("The webhook's URL, which must be kept secret.")]

    def addresses(self, name: str) -> list[Address]:
        return [Address(name, secret=self.url)]


class Webhook(HttpReceiver):
    # All that waited for the rate limit goes out as one message, so a flood becomes a summary.
    limits = Limits(
        window_seconds=30,
        requests_max=12,
        routine_requests_max=4,
        routine_in_flight_max=1,
        batch_max=500,
    )
    closes_superseded = False
    updates_in_place = False

    @classmethod
    def create(cls, address: Address, public_url: str, settings: ReceiverSettings | None) -> Self:
        url = address.secret.reveal() if address.secret else ""
        if not is_http_url(url):
            raise UserError("The webhook's secret is not a URL. Put the whole https:// URL there.")
        return cls(address, public_url, url)

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        ordered = sorted(messages, key=lambda message: message.order)
        lines: list[str] = []
        blocks: list[object] = []
        for message in ordered[:_LINES_MAX]:
            heading = self._linked(message.heading, message.alert.page)
            summary = _escaped(message.alert.summary)
            lines.append(f"{heading}: `{summary}`")
            plain = {"type": "plain_text", "text": summary, "emoji": False}
            blocks += [_context_block(heading), {"type": "section", "text": plain}]
        if rest := ordered[_LINES_MAX:]:
            counts = Counter(message.heading.lower() for message in rest)
            tally = "; ".join(f"{count:,} {heading}" for heading, count in counts.items())
            lines.append(self._linked(f"And {len(rest):,} more: {tally}", "/"))
            blocks.append(_context_block(lines[-1]))
        text = "\n".join(lines)
        return {"text": text, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}

    def _linked(self, words: str, page: str) -> str:
        link = self.link(page)
        return f"<{link}|{words}>" if 0 < len(link) < 2000 else words


def _context_block(markup: str) -> object:
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": markup, "verbatim": True}]}


def _escaped(text: str) -> str:
    """Return text that cannot mention, link, or end its code span."""
    escaped = clip(text, _SUMMARY_LENGTH_MAX).translate(_ESCAPES)
    return escaped.replace("://", f":{_ZERO_WIDTH_SPACE}//")
