"""Questions, sleeps, signals, operations and undo on the web page."""

import json

from playwright.sync_api import expect
from test_page import MARKUP, assert_is_text, button, status, step


def output(system, run):
    return json.loads(system.muster("runs", "show", run, "--json"))["output"]


def test_a_question_has_a_form_that_shows_a_refusal_and_stays_open(system, page):
    system.submit("planned", MARKUP, "r")
    page.goto("/#/waits")
    question = page.get_by_role("article", name="question")
    assert_is_text(question.get_by_role("heading"))
    question.get_by_label("headline").fill('Tides "turn"')
    question.get_by_label("urgent").select_option("No")
    question.get_by_label("desk").select_option("sport")
    author = question.get_by_role("group", name="author")
    author.get_by_label("name").fill("Ada")
    author.get_by_label("id (optional)").fill(str(2**53 + 1))
    question.get_by_label("tags").fill('["sea"]')
    for words, why in [("", "$.words"), ("many", "words is not a number"), ("12", "$.words")]:
        question.get_by_label("words").fill(words)
        button(page, "Send the answer").click()
        expect(question.get_by_role("alert")).to_contain_text(why)
    question.get_by_label("words").fill("300")
    button(page, "Send the answer").click()

    # With no schema the form asks for text, and can take any JSON.
    expect(question.get_by_role("heading")).to_have_text("Why?")
    expect(question.get_by_label("Answer", exact=True)).to_be_visible()
    button(page, "Write JSON").click()
    question.get_by_label("Answer as JSON").fill("[1, null]")
    button(page, "Send the answer").click()
    page.goto("/#/runs/r")
    expect(status(page)).to_have_text("complete")
    author = {"name": "Ada", "id": 2**53 + 1}
    plan = {"headline": 'Tides "turn"', "words": 300, "urgent": False, "desk": "sport", "author": author}
    assert output(system, "r") == [plan | {"tags": ["sea"]}, [1, None]]


def test_a_suspended_run_is_woken_and_signalled(system, page):
    system.submit("embargoed", MARKUP, "r")
    page.goto("/#/runs/r")
    expect(page.get_by_role("article", name="sleep")).to_contain_text("embargo until")
    expect(step(page, "embargo")).to_contain_text("suspended")
    button(page, "Wake now").click()

    signal = page.get_by_role("article", name="signal")
    assert_is_text(signal)
    signal.get_by_label("Payload").fill("{")
    button(page, "Send the signal").click()
    expect(signal.get_by_role("alert")).to_contain_text("not JSON")
    signal.get_by_label("Payload").fill('{"by": "Ada"}')
    button(page, "Send the signal").click()
    expect(status(page)).to_have_text("complete")
    assert output(system, "r") == {"by": "Ada"}

    timeline = page.get_by_role("region", name="Timeline")
    timeline.locator("summary", has_text="release").click()
    expect(timeline.locator(".payload")).to_contain_text("Ada")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_undo_that_failed_is_settled_without_a_payload(system, page):
    system.submit("embargoed", "go", "r")
    page.goto("/#/runs/r")
    expect(page.get_by_role("article", name="sleep")).to_be_visible()
    system.muster("runs", "cancel", "r")
    expect(page.get_by_role("article", name="escalation")).to_contain_text("An undo has failed")
    expect(page.get_by_role("region", name="Undo")).to_contain_text("undo:announce")
    expect(button(page, "Correct the payload")).to_have_count(0)
    button(page, "It was done by hand").click()
    expect(status(page)).to_have_text("cancelled")


def test_two_thousand_operations_are_counted_and_shown_in_part(system, page):
    system.submit("editor", 2000, "r")
    page.goto("/#/runs/r")
    operations = page.get_by_role("region", name="Operations")
    expect(operations.get_by_role("heading")).to_have_text("Operations: 2,001 complete, 1 suspended")
    expect(operations.locator(".step")).to_have_count(10)
    expect(step(page, "print")).to_contain_text("from editor")
    button(page, "Show more (1,992 left)").click()
    expect(operations.locator(".step")).to_have_count(110)

    timeline = page.get_by_role("region", name="Timeline")
    expect(timeline.locator("li")).to_have_count(200)
    step(page, "print").click()
    expect(timeline.locator("li")).to_have_count(1)
    button(page, "Send the signal").click()
    expect(status(page)).to_have_text("complete")
