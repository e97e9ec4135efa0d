"""The web page, as a person uses it."""

import json
import re

import pytest
from checks import MARKUP, assert_is_text
from playwright.sync_api import expect


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def status(page):
    return page.get_by_role("status", name="Status of the run")


def step(page, name):
    return page.get_by_role("group", name="Steps").get_by_role("button", name=re.compile(f"^{name}"))


def panel(page):
    return page.get_by_role("region", name="Details", exact=True)


def row(page, name):
    return page.get_by_role("treeitem", name=re.compile(f"^{re.escape(name)}"))


def test_a_run_is_started_seen_to_move_approved_and_corrected(system, page):
    (system.folder / "hold").touch()
    page.goto("/")
    expect(page.get_by_text("There are no runs yet.")).to_be_visible()
    page.get_by_role("link", name="Start a run").click()
    page.get_by_label("Target").select_option("story")
    editor = page.get_by_role("textbox", name="Input")
    assert json.loads(editor.input_value()) == {"topic": ""}
    for wrong, why in [("{", "not JSON"), ('{"topic": 1}', "$.topic")]:
        editor.fill(wrong)
        button(page, "Start").click()
        expect(page.get_by_role("alert")).to_contain_text(why)
    editor.fill(json.dumps({"topic": MARKUP}))
    button(page, "Start").click()

    # Progress is not in the report, so only the event stream can have brought it.
    expect(step(page, "research")).to_contain_text("reading the sources")
    expect(step(page, "write")).to_contain_text("pending")
    (system.folder / "hold").unlink()
    expect(step(page, "research")).to_contain_text("confidence 0.86")
    approval = page.get_by_role("article", name="approval")
    assert_is_text(approval)
    approval.get_by_label("Your name").fill("Ada")
    button(page, "Approve").click()

    escalation = page.get_by_role("article", name="escalation")
    expect(escalation.locator("mark")).to_contain_text('"body": missing')
    assert_is_text(escalation)
    button(page, "Correct the payload").click()
    editor = page.get_by_label("Corrected payload")
    button(page, "Send the correction").click()
    expect(escalation.get_by_role("alert")).to_contain_text("$.body")
    corrected = json.loads(editor.input_value()) | {"body": "All is well.", "id": 2**53 + 1}
    editor.fill(json.dumps(corrected)[:-1] + ', "price": 0.1234567890123456789}')
    button(page, "Send the correction").click()
    expect(escalation.get_by_role("alert")).to_contain_text("at $.payload.price, the number 0.1234567890123456789")
    editor.fill(json.dumps(corrected))
    button(page, "Send the correction").click()

    expect(status(page)).to_have_text("complete")
    assert_is_text(page.get_by_role("region", name="Output"))
    report = json.loads(system.muster("runs", "show", page.url.rsplit("/", 1)[1], "--json"))
    assert report["output"] == corrected
    trace = f"http://localhost:16686/trace/{report['trace_id']}"
    expect(page.get_by_role("link", name="Open in Jaeger")).to_have_attribute("href", trace)

    page.get_by_role("tab", name="Decisions").click()
    expect(page.get_by_role("region", name="History")).to_contain_text("Ada approved it")
    step(page, "write").click()
    page.get_by_role("tab", name="Details").click()
    expect(panel(page)).to_contain_text("Cost0.0045")
    assert_is_text(page.get_by_role("region", name="Input"))
    step(page, "publish").click()
    expect(page.get_by_role("region", name="Put to a person")).to_contain_text("Ada corrected the payload")
    expect(page.get_by_role("region", name="Input")).to_contain_text("All is well.")


def test_a_nested_wait_is_rejected_by_keyboard_and_keeps_what_was_typed(system, page):
    system.submit("outer", "first", "a/b ü")
    page.goto("/#/waits")
    button(page, "Reject").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("needs a reason")
    page.keyboard.type("too ")
    system.submit("signed", "second", "other")
    expect(page.get_by_role("link", name="Waiting")).to_contain_text("2")
    expect(page.get_by_role("article")).to_have_count(2)
    page.keyboard.type("long")
    for key in ["Tab", "Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("article")).to_have_count(1)

    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name="a/b ü").press("Enter")
    expect(status(page)).to_have_text("failed")
    expect(page.get_by_role("alert").first).to_contain_text("too long")
    page.get_by_role("link", name="Open the run of signed").press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("signed")


@pytest.mark.parametrize("system", [{"MUSTER_TOKEN": "open-sesame"}], indirect=True)
def test_the_token_is_asked_for_and_opens_the_events_too(system, page):
    (system.folder / "hold").touch()
    system.submit("story", {"topic": "Tokens"}, "held")
    page.goto("/#/runs/held")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong.")
    page.get_by_label("Token").fill("open-sesame")
    page.keyboard.press("Enter")
    expect(step(page, "research")).to_contain_text("reading the sources")
