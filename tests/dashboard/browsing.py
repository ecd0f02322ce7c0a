"""What a person does on the dashboard."""

import csv
from pathlib import Path

from playwright.sync_api import expect


def refresh(page):
    """Do as a returning tab does, which spares the wait for the timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def sign_in(page, token):
    button(page, "Sign in").click()
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def act(page, within, label, result, **fields):
    """Press a button, fill in its dialog, confirm, and wait for the message about the result."""
    button(within, label).first.click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_be_visible()
    if (name := dialog.get_by_label("Your name")).count():
        name.fill("ana")
    for field, value in fields.items():
        dialog.get_by_label(field, exact=True).fill(value)
    button(dialog, label).click()
    expect(page.locator("#message")).to_contain_text(result)
    button(page, "Dismiss").click()


def downloaded(page, within):
    """Return the rows of a table's CSV file."""
    with page.expect_download() as download:
        button(within, "Download CSV").click()
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
