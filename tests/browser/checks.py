"""What the tests of every view assert."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def assert_is_text(within):
    expect(within).to_contain_text(MARKUP)
    expect(within.page.locator("img[src=x], b")).to_have_count(0)


def assert_fits_a_phone(page):
    """Leaves the tab at a phone's width."""
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
