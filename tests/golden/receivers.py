"""A loopback server that records requests, and what of each receiver's requests is compared."""

import json
import re
import threading
import time
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# The server measures durations up to today, and the recording is more than a day old.
_AGE = re.compile(r"\b\d[\d,]* (?:d|days)\b(?: \d+ (?:h|hours?)\b)?")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")
_RECORDING_DAY = "2025-03-03"
_LINK = re.compile(r"<(?P<link>[^|]+)\|(?P<text>.+)>")


@contextmanager
def recorder():
    """Yield a URL that accepts every POST, and the list of paths and bodies that it gets."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, json.loads(body)))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def pagerduty_events(pagerduty):
    """Return the events by dedup key. Only those of one key have a fixed order."""
    return sorted(map(_without_today, pagerduty.accepted), key=lambda event: event["dedup_key"])


def alertmanager_alerts(requests):
    """Return the alerts of all batches, since timing decides which share a batch."""
    alerts = [
        alert | {"endsAt": "future" if _is_future(alert["endsAt"]) else "past"}
        for path, batch in list(requests)
        if path == "/api/v2/alerts"
        for alert in batch
    ]
    return sorted(map(_without_today, alerts), key=lambda alert: sorted(alert["labels"].items()))


def webhook_entries(requests):
    """Return each alert of each message, since timing decides which share a message."""
    entries = []
    for path, message in list(requests):
        if path.startswith("/webhook/"):
            blocks, lines = message["blocks"], message["text"].splitlines()
            options = {key: message[key] for key in message.keys() - {"blocks", "text"}}
            for line, heading, body in zip(lines, blocks[::2], blocks[1::2], strict=True):
                link = _LINK.fullmatch(heading["elements"][0]["text"])["link"]
                entry = {"path": path, "link": link, "text": line, "blocks": [heading, body]}
                entries.append(_without_today(options | entry))
    return sorted(entries, key=lambda entry: (entry["path"], entry["link"], entry["text"]))


def _is_future(moment):
    return datetime.fromisoformat(moment).timestamp() > time.time()


def _without_today(value):
    text = _AGE.sub("<age>", json.dumps(value))
    text = _TIME.sub(lambda at: at[0] if at[0].startswith(_RECORDING_DAY) else "<now>", text)
    return json.loads(text)
