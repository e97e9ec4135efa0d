"""One browser for all tests, and a tab for each. `make test-browser` sets MUSTER and CHROMIUM.

Each test gets a newsroom of its own. If its module sets `PROJECT` to the name of another folder, the module's tests
share one system of that project instead. Such a module may also set `MODEL`, the handler that stands in for its model,
and `SETTINGS`, its environment variables.
"""

import os

import pytest
from playwright.sync_api import expect, sync_playwright
from system import DEADLINE, Parrot, newsroom, project

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"])


@pytest.fixture(scope="module")
def shared_system(request, tmp_path_factory):
    name = request.module.PROJECT
    model = getattr(request.module, "MODEL", Parrot)
    settings = getattr(request.module, "SETTINGS", {})
    with project(name, tmp_path_factory.mktemp(name), model, **settings) as system:
        yield system


@pytest.fixture
def system(request, tmp_path):
    if hasattr(request.module, "PROJECT"):
        yield request.getfixturevalue("shared_system")
        return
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
