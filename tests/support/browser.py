"""Chromium, for the tests of the page and of the notebook widget."""

import contextlib
import os
import shutil

import pytest

_QUIET = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip

# Markup in which each piece would ask the page's own server for /canary, or set `window.ran`.
MARKUP = (
    '<img src="/canary" onerror="window.ran=1"><script>window.ran=1</script><a href="/canary">x</a> ![i](/canary) '
    "[l](/canary)"
)


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=program, args=_QUIET)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def tab(browser, **options):
    """A page whose `requested` lists all that it asked for. An error or a breach of its policy fails the test."""
    with browser.new_context(**{"viewport": {"width": 1440, "height": 900}} | options) as context:
        page, faults = context.new_page(), []
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        yield page
        assert not faults


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()
