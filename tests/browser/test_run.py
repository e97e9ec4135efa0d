"""The view of one run: its panel, its waterfall, its items and its actions."""

import json
import re

from checks import MARKUP, assert_fits_a_phone, assert_is_text
from playwright.sync_api import expect
from test_page import button, panel, row, status, step

PROJECT = "foundry"


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def tab(page, name):
    return page.get_by_role("tab", name=name, exact=True)


def cell(page, item):
    return page.get_by_role("option", name=f"Item {item},")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_failed_run_opens_on_its_failure_and_is_retried(system, page):
    orders = {"melt": {}, "pour": {"fail": MARKUP, "unless": "mended"}, "label": "bell"}
    system.submit("casting", orders, "<b>r</b>", "--label", "for=<b>Ada</b>", "--session", "<b>s</b>")
    page.goto("/#/runs/%3Cb%3Er%3C%2Fb%3E")
    expect(status(page)).to_have_text("failed")
    expect(panel(page).get_by_role("heading").first).to_have_text("pour")
    assert_is_text(panel(page).get_by_role("alert"))
    expect(page.get_by_role("group", name="Traceback")).to_contain_text("smith.py")
    assert_is_text(page.get_by_role("group", name="Printed lines"))
    expect(page.get_by_role("link", name="<b>s</b>")).to_have_attribute("href", "#/sessions/%3Cb%3Es%3C%2Fb%3E")
    expect(page.get_by_role("link", name="for=<b>Ada</b>")).to_have_attribute("href", re.compile(r"^#/runs\?label=for"))
    assert_fits_a_phone(page)

    # The choice of the whole run survives a reload, where the default would be the failure.
    button(page, "Show the run").click()
    page.reload()
    assert_is_text(region(page, "Errors"))

    (system.folder / "mended").touch()
    button(page, "Retry").click()
    # The server starts the run, and its answer is lost.
    page.route("**/retry", lambda route: route.fetch() and route.abort(), times=1)
    button(page, "Start the retry").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot be reached")
    button(page, "Start the retry").click()
    expect(status(page)).to_have_text("complete")
    assert len(json.loads(system.muster("runs", "list", "--session", "<b>s</b>", "--json"))["runs"]) == 2
    expect(page.get_by_role("link", name="<b>r</b>")).to_be_visible()
    expect(row(page, "melt")).to_contain_text("reused")
    expect(button(page, "Retry")).to_have_count(0)

    first_retry = page.url.rsplit("/", 1)[1]
    row(page, "label").click()
    button(page, "Retry from this step").click()
    button(page, "Start the retry").click()
    expect(page.get_by_role("link", name=first_retry)).to_be_visible()
    expect(status(page)).to_have_text("complete")
    expect(row(page, "pour")).to_contain_text("reused")
    expect(row(page, "label")).not_to_contain_text("reused")


def test_the_waterfall_says_why_each_task_started_again(system, page):
    melt = {"doubt_once": "doubted", "calls": [MARKUP], "sure": 1}
    pour = {"crash_once": "crashed", "stumble": MARKUP, "until": "poured"}
    system.submit("casting", {"melt": melt, "pour": pour, "label": "bell"}, "again")
    page.goto("/#/runs/again?step=pour")
    expect(row(page, "melt")).to_contain_text("because the gate refused its result")
    expect(row(page, "melt")).to_contain_text("Resumed after 1 suspension")
    assert_is_text(row(page, "<img"))
    expect(row(page, "pour")).to_contain_text(re.compile("after a crash.*after a failure and a backoff of"))
    assert_is_text(row(page, "pour"))

    expect(panel(page).get_by_role("status")).to_have_text("hammering")
    length = row(page, "pour").locator(".fall-length")
    expect(length).not_to_have_text(length.inner_text())
    (system.folder / "poured").touch()
    expect(status(page)).to_have_text("complete")
    track = row(page, "pour").locator(".fall-track").bounding_box()
    last_bar = row(page, "pour").locator(".fall-bar").last
    ends = [box["x"] + box["width"] for box in (last_bar.bounding_box(), track)]
    assert track["x"] < ends[0] <= ends[1] + 3
    row(page, "melt").click()
    button(page, "Zoom to row").click()
    expect(last_bar).not_to_be_in_viewport()

    # One step has stated a confidence of 1, and the others none.
    expect(panel(page)).to_contain_text("Confidence1.00")
    expect(region(page, "Decisions")).to_contain_text("confidence 0.25 is below 0.5")
    row(page, "pour").click()
    expect(region(page, "Output")).to_contain_text("poured")
    for part in (panel(page), step(page, "pour"), step(page, "label")):
        expect(part).not_to_contain_text(re.compile("confidence", re.IGNORECASE))

    tab(page, "Decisions").click()
    assert_is_text(region(page, "History"))
    button(page, "melt").first.click()
    expect(panel(page).get_by_role("heading").first).to_have_text("melt")
    step(page, "pour").click()
    tab(page, "Attempts").click()
    page.reload()
    expect(region(page, "Starts and waits")).to_contain_text(re.compile("Its worker died.*Failed.*Backoff.*Working"))
    assert_fits_a_phone(page)
    button(page, "Result 1").click()
    assert_is_text(panel(page).get_by_role("alert"))
    expect(region(page, "Output")).to_have_count(0)
    button(page, "Show the latest").click()
    expect(region(page, "Output")).to_be_visible()


def test_items_are_a_grid_with_failures_first_that_works_by_keyboard(system, page):
    items = [{"fail": MARKUP} if item in (7, 205) else {"n": item} for item in range(210)]
    items[3] = {"n": "x" * 140_000}
    items[209] = {"until": "cast"}
    (system.folder / "items.json").write_text(json.dumps(items))
    system.muster("run", "batch", "--input", "@items.json", "--id", "list", "--detach")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto("/#/runs/list")
    expect(button(page, "complete 207")).to_be_visible()
    cells = page.get_by_role("option")
    expect(cells).to_have_count(200)
    assert cells.all_inner_texts()[:4] == ["7", "205", "0", "1"]
    button(page, "running 1").click()
    expect(cells).to_have_text(["209"])
    (system.folder / "cast").touch()
    expect(page.get_by_text("No item is running.")).to_be_visible()
    expect(status(page)).to_have_text("partial")

    button(page, "failed 2").click()
    expect(cells).to_have_text(["7", "205"])
    button(page, "all 210").click()
    expect(cells).to_have_count(200)
    expect(page.locator("[role=option][tabindex='0']")).to_have_count(1)
    cell(page, 7).focus()
    press(page, "ArrowRight", "Enter")
    expect(panel(page).get_by_role("heading").first).to_have_text("cast[205]")
    assert_is_text(panel(page).get_by_role("alert"))
    assert page.url.endswith("?step=cast&item=205")
    above = cell(page, 205).bounding_box()
    press(page, "ArrowDown")
    below = page.locator(":focus").bounding_box()
    assert (below["x"], below["y"] > above["y"]) == (above["x"], True)
    press(page, "PageDown")
    expect(cells).to_have_count(10)
    press(page, "End")
    expect(cell(page, 209)).to_be_focused()

    page.get_by_label("Item", exact=True).fill("3")
    press(page, "Enter")
    region(page, "Output").get_by_role("button", name="Load it (137 KiB)").click()
    expect(region(page, "Output")).to_contain_text("xxx")
    page.goto("/#/runs/list?step=cast&item=0")
    expect(region(page, "Input")).to_contain_text('"n": 0')
    expect(cell(page, 0)).to_have_attribute("aria-selected", "true")
    assert_fits_a_phone(page)
    cell(page, 1).click()
    expect(region(page, "Input")).to_be_in_viewport()
    assert [url for url in asked if url.endswith(("/runs/list", "/events")) and "/api/" in url] == []


def test_a_nested_run_unfolds_by_keyboard_with_its_question_sleep_and_signal(system, page):
    system.submit("contract", MARKUP, "nested")
    page.goto("/#/runs/nested")
    question = page.get_by_role("article", name="question")
    question.get_by_label("Answer", exact=True).fill("<b>large</b>")
    question.get_by_label("Your name").fill("<b>Ada</b>")
    button(page, "Send the answer").click()
    expect(page.get_by_role("article", name="sleep")).to_contain_text("fulfil/cool since")

    row(page, "note").focus()
    press(page, "ArrowDown", "ArrowRight")
    expect(row(page, "cool")).to_contain_text("Sleeping")
    press(page, "ArrowRight", "Enter")
    assert_is_text(region(page, "Question"))
    expect(region(page, "Question")).to_contain_text("<b>Ada</b> answered")
    expect(region(page, "Answer")).to_contain_text("<b>large</b>")

    # The parent's log does not grow while the nested run goes from its sleep to its signal.
    button(page, "Wake now").click()
    expect(row(page, "paid")).to_contain_text("Waiting for a signal")
    row(page, "paid").focus()
    press(page, "ArrowLeft", "ArrowLeft")
    expect(row(page, "paid")).to_have_count(0)
    expect(row(page, "fulfil")).to_be_focused()
    page.reload()
    expect(region(page, "Answer")).to_contain_text("<b>large</b>")

    button(page, "Cancel the run").click()
    button(page, "Cancel it").click()
    expect(status(page)).to_have_text("cancelled")
    row(page, "fulfil").click()
    page.get_by_role("link", name="Open the run of order").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("order")
    expect(status(page)).to_have_text("cancelled")
    expect(button(page, "Retry")).to_have_count(0)


def test_a_team_and_a_model_agent_open_on_their_conversations(system, page):
    system.submit("office", [["clerk", {"task": MARKUP}]], "team")
    system.submit("scribe", MARKUP, "model")
    page.goto("/#/runs/team")
    expect(status(page)).to_have_text("complete")
    assert_is_text(region(page, "Conversation"))
    row(page, "leader.1").click()
    expect(panel(page).get_by_role("heading").first).to_have_text("leader.1")
    assert_is_text(region(page, "Conversation"))
    tab(page, "Details").click()
    expect(panel(page)).to_contain_text("1,000 in, 100 out")
    expect(panel(page)).not_to_contain_text(re.compile("null|native|Ok"))

    page.goto("/#/runs/model")
    expect(tab(page, "Conversation")).to_have_attribute("aria-selected", "true")
    assert_is_text(region(page, "Conversation"))
    expect(page.locator("main")).not_to_contain_text(re.compile("confidence", re.IGNORECASE))


def test_a_delayed_run_shows_its_wait_and_an_unknown_run_or_step_is_named(system, page):
    system.submit("clerk", MARKUP, "later", "--after", "1h")
    page.goto("/#/runs/later")
    expect(page.get_by_text("It starts at")).to_be_visible()
    expect(row(page, "The run")).to_contain_text("Waiting for its start time")
    row(page, "The run").click()
    assert_is_text(region(page, "Input"))

    page.goto(f"/#/runs/later?step={MARKUP}")
    assert_is_text(panel(page).get_by_role("alert"))
    button(page, "Show the run").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.goto("/#/runs/nobody")
    expect(page.get_by_role("alert")).to_contain_text("nobody")


def test_a_run_of_a_replay_says_so_and_has_no_retry(system, page):
    system.muster("run", "smith", "--input", json.dumps({"calls": [MARKUP]}), "--label", "for=replay")
    replay = json.loads(system.muster("replay", "smith", "--label", "for=replay", "--yes", "--json"))
    page.goto(f"/#/runs/{replay['cases'][0]['after']['run_id']}")
    expect(status(page)).to_have_text("complete")
    link = page.get_by_role("link", name=replay["replay_id"], exact=True)
    expect(link).to_have_attribute("href", f"#/replays/{replay['replay_id']}")
    expect(region(page, "Output")).to_be_visible()
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    row(page, "<img").click()
    expect(region(page, "Decisions")).to_contain_text("record")
    assert_is_text(region(page, "Output"))
