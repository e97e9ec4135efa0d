"""Questions, sleeps, signals, operations and undo on the web page."""

import json
import re

from checks import MARKUP, assert_is_text
from playwright.sync_api import expect
from test_page import button, row, status, step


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
    expect(page.get_by_role("article", name="sleep")).to_contain_text(re.compile("embargo since .*, until "))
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

    row(page, "release").click()
    expect(page.get_by_role("region", name="Signal")).to_contain_text("Ada")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_undo_that_failed_is_settled_without_a_payload(system, page):
    system.submit("embargoed", "go", "r")
    page.goto("/#/runs/r")
    expect(page.get_by_role("article", name="sleep")).to_be_visible()
    system.muster("runs", "cancel", "r")
    expect(page.get_by_role("article", name="escalation")).to_contain_text("An undo has failed")
    expect(row(page, "undo:announce")).to_contain_text("Waiting for a person")
    expect(button(page, "Correct the payload")).to_have_count(0)
    button(page, "It was done by hand").click()
    expect(status(page)).to_have_text("cancelled")


def test_two_thousand_operations_are_counted_and_shown_in_part(system, page):
    system.submit("editor", 2000, "r")
    page.goto("/#/runs/r")
    expect(page.get_by_role("group", name="Steps")).to_contain_text("2,001 complete")
    expect(step(page, "print")).to_contain_text("suspended")
    # The handler, one page of its operations, and the way to the next.
    expect(page.get_by_role("treeitem")).to_have_count(52)
    row(page, "Later rows (1,952)").click()
    expect(row(page, "Earlier rows (50)")).to_be_visible()
    expect(row(page, "check")).to_have_count(0)

    with page.expect_response(re.compile(r"/outline\?from=2002")) as polled:
        button(page, "Send the signal").click()
    assert [each["id"] for each in polled.value.json()["steps"]] == ["editor", "print"]
    expect(status(page)).to_have_text("complete")
    expect(page.get_by_role("group", name="Steps")).to_contain_text("2,003 steps: 2,003 complete")
