"""Headless Chromium under Playwright, able to reach loopback and nothing else.

    def test_dashboard(page, daemon):  # A plain `def`: Playwright runs its own event loop.
        page.goto(daemon("demo").url)
        expect(page.get_by_role("heading", name="Findings")).to_be_visible()

The `page` fixture fails a test whose page threw an uncaught exception. For other settings, or
outside pytest:

    with open_page(color_scheme="dark", viewport={"width": 390, "height": 844}) as page:
        page.screenshot(path="phone.png")
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from playwright.sync_api import Page, sync_playwright

from tests.support.programs import program

_FLAGS = (
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-pings",
)
_UNTIL_SHOWN = """async (words) => {
    while (!document.querySelector("main").textContent.includes(words)) {
        if (performance.now() > 60_000) throw new Error(`${location.hash} never showed ${words}`);
        await new Promise(requestAnimationFrame);
    }
}"""


@contextmanager
def open_page(**context_options: Any) -> Iterator[Page]:
    """Takes the options of Playwright's `new_context`.

    Nothing is kept between pages, because while Playwright lives, its event loop occupies the
    thread and no async test can run.
    """
    executable = program("chromium")
    defaults = {"viewport": {"width": 1440, "height": 900}, "locale": "en-US", "timezone_id": "UTC"}
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=executable, args=_FLAGS)) as browser,
    ):
        yield browser.new_context(**defaults | context_options).new_page()


def wait_until_shown(page: Page, words: str) -> None:
    """For benchmarks, because Playwright's own waits look again only every half second."""
    page.evaluate(_UNTIL_SHOWN, words)
