"""The manual's pages, and their parts."""

import re
from textwrap import dedent

from tools.docs.pages import DOCS, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("deploy/**/*.md")])
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def read(name):
    return (DOCS / name).read_text("utf-8")


def blocks(text, language):
    return [dedent(body) for found, body in _FENCE.findall(text) if found == language]


def prose(text):
    return _FENCE.sub("", text)


def anchors(text):
    """Return the anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.+)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
