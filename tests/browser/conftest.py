"""One browser for all tests, and a system and a tab for each. `make test-browser` sets MUSTER and CHROMIUM."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright
from system import DEADLINE, newsroom

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"])


@pytest.fixture
def system(request, tmp_path):
    with newsroom(tmp_path, MUSTER_JAEGER_URL="http://localhost:16686", **getattr(request, "param", {})) as system:
        yield system


@pytest.fixture
def page(browser, system):
    """An uncaught exception, or anything that the security policy blocks, fails the test."""
    context = browser.new_context(base_url=system.url, locale="en-US")
    context.set_default_timeout(DEADLINE * 1000)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield page
    context.close()
    assert faults == []
