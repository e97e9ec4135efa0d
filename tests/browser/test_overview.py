"""The views of the whole system. Each test has labels or targets of its own, since they share one system."""

import json
import re
from datetime import datetime, timedelta

from checks import MARKUP, assert_fits_a_phone, assert_is_text
from playwright.sync_api import expect

PROJECT = "shop"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def rows(within):
    return within.locator("tbody tr")


def submit(page, run, target, value, session=None, **labels):
    body = {"target": target, "input": value, "session_id": session, "labels": labels}
    assert page.request.post("/api/v1/runs", data=body, headers={"idempotency-key": run}).status == 202


def report(page, run):
    return page.request.get(f"/api/v1/runs/{run}").json()


def test_the_shell_works_by_keyboard_and_on_a_phone(page):
    page.goto("/#/start")
    expect(page.get_by_role("textbox", name="Input")).to_be_visible()
    assert_fits_a_phone(page)
    page.keyboard.press("Tab")
    expect(link(page, "Skip to the content")).to_be_in_viewport()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Target")).to_be_focused()
    for name in ["Runs", "Waiting", "Schedules", "Keys", "Fleet", "Messages"]:
        tab = link(page.get_by_role("navigation", name="Views"), name)
        tab.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        expect(tab).to_have_attribute("aria-current", "page")
        expect(tab).to_be_in_viewport(ratio=0.9)


def test_a_row_previews_its_run_and_links_to_its_label_and_session(page):
    submit(page, MARKUP, "clerk", {"question": MARKUP}, MARKUP, topic=MARKUP, test="row")
    submit(page, "plain", "packer", "plain words", test="row")
    page.goto("/#/runs?label=test=row&status=complete")
    expect(rows(page)).to_have_count(2)
    row = rows(page).filter(has_text="clerk")
    for cell in [".run", ".preview", ".session", ".labels"]:
        assert_is_text(row.locator(cell))
    expect(row.locator("td.number")).to_have_text([re.compile(r"\d m?s$"), "0.0045"])
    assert row.locator("td").evaluate_all(
        "cells => cells.every((cell) => getComputedStyle(cell).display === 'table-cell')"
    )
    assert_fits_a_phone(page)
    expect(row.locator(".session a")).to_have_attribute("href", re.compile("^#/sessions/%3Cimg"))

    link(row, f"topic={MARKUP}").click()
    expect(rows(page)).to_have_count(1)
    assert_is_text(page.get_by_role("button", name="Remove topic"))
    page.get_by_label("Run id").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("clerk")


def test_the_filter_is_in_the_url_through_paging_history_and_a_reload(page):
    for number in range(27):
        submit(page, f"parcel-{number}", "packer", number, f"shopper-{number % 9}", test="pages", shelf=str(number % 3))
    page.goto("/#/runs")
    label = page.get_by_label("Label", exact=True)
    label.fill("test=pages")
    label.press("Enter")
    expect(label).to_be_focused()
    link(page, "Older").and_(page.locator("[href*=pages]")).press("Enter")
    expect(rows(page).locator(".run")).to_have_text(["parcel-1", "parcel-0"])

    label.fill("shelf=1")
    label.press("Enter")
    expect(rows(page)).to_have_count(9)
    page.get_by_label("Session").fill("shopper-4")
    page.keyboard.press("Enter")
    page.get_by_label("Target").select_option("packer")
    page.reload()
    expect(rows(page).locator(".run")).to_have_text(["parcel-22", "parcel-13", "parcel-4"])
    page.get_by_label("Status").select_option("waiting")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    for _ in range(3):
        page.go_back()
    expect(rows(page)).to_have_count(9)
    expect(page.get_by_label("Session")).to_have_value("")
    page.go_forward()
    expect(rows(page)).to_have_count(3)
    button(page, "Remove shelf=1").press("Enter")
    expect(page).not_to_have_url(re.compile("shelf"))

    # The browser is in this machine's zone.
    def local(**shift):
        return (datetime.now() + timedelta(**shift)).strftime("%Y-%m-%dT%H:%M")

    page.get_by_label("Submitted").select_option("Between…")
    page.get_by_label("Until").fill(local(hours=-3))
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("Until").fill(until := local(hours=3))
    expect(rows(page)).to_have_count(3)
    page.get_by_label("From").fill(local(hours=2))
    page.reload()
    expect(page.get_by_text("No run matches.")).to_be_visible()
    expect(page.get_by_label("Until")).to_have_value(until)
    assert_fits_a_phone(page)

    page.goto("/#/runs?status=lost")
    expect(page.get_by_role("alert")).to_contain_text("lost")
    page.goto("/#/runs?label=shelf=1&label=shelf=2")
    button(page, "Retry matching…").click()
    expect(page.get_by_role("status")).to_contain_text("two values")


def test_a_cancel_by_filter_counts_first_and_spares_other_and_later_runs(page):
    for run in ["held-1", "held-2"]:
        submit(page, run, "hold", 1, batch=MARKUP)
    submit(page, "held-apart", "hold", 1, batch="other")
    page.goto("/#/runs")
    expect(button(page, "Cancel matching…")).to_be_hidden()
    link(page, f"batch={MARKUP}").first.click()
    button(page, "Cancel matching…").press("Enter")
    dialog = page.get_by_role("dialog", name="Cancel 2 runs?")
    assert_is_text(dialog)
    assert_fits_a_phone(page)
    page.keyboard.press("Escape")
    expect(button(page, "Cancel matching…")).to_be_focused()
    assert report(page, "held-1")["status"] != "cancelled"

    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    page.keyboard.press("Enter")
    dialog.get_by_label("Reason").fill("wrong file")
    submit(page, "held-later", "hold", 1, batch=MARKUP)
    button(dialog, "Cancel 2 runs").click()
    expect(page.get_by_role("status")).to_have_text("Asked for 2 runs to be cancelled.")
    expect(rows(page).locator(".badge")).to_have_text(["running", "cancelled", "cancelled"])
    assert "wrong file" in json.dumps(report(page, "held-1")["errors"])
    assert report(page, "held-apart")["status"] == "running"


def test_a_retry_by_filter_starts_each_failed_run_once(page):
    for run, value in [("torn", "torn"), ("wet", "wet"), ("good", "fine")]:
        submit(page, run, "courier", value, test="retry")
    page.goto("/#/runs?label=test=retry")
    expect(rows(page).locator(".badge")).to_have_text(["complete", "failed", "failed"])
    button(page, "Cancel matching…").click()
    expect(page.get_by_role("status")).to_contain_text("nothing to cancel")
    for outcome in ["Retried 2 runs.", "Retried 0 runs. 2 runs had a retry already."]:
        button(page, "Retry matching…").click()
        button(page.get_by_role("dialog"), "Retry 2 runs").click()
        expect(page.get_by_role("status")).to_have_text(outcome)
        expect(rows(page)).to_have_count(5)


def test_a_schedule_is_paused_resumed_and_run_and_shows_what_it_skipped(page):
    page.goto("/#/schedules")
    patrol = page.get_by_role("region", name="patrol")
    expect(patrol.get_by_role("link", name="schedule.patrol.")).to_be_visible()
    patrol.get_by_text("Skipped lately").press("Enter")
    expect(rows(patrol).first).to_contain_text("The previous run was unfinished")

    stocktake = page.get_by_role("region", name="stocktake")
    expect(stocktake).to_contain_text("0 2 29 2 * in Europe/Berlin")
    expect(stocktake.locator("time")).to_have_attribute("datetime", re.compile("-02-29T02:00"))
    button(stocktake, "Pause").press("Enter")
    expect(stocktake.locator(".badge")).to_have_text("paused")
    expect(stocktake.locator("time")).to_have_count(0)
    expect(button(stocktake, "Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(stocktake.locator(".badge")).to_have_text("active")

    button(stocktake, "Run now").click()
    started = stocktake.get_by_role("status").get_by_role("link").inner_text()
    assert_fits_a_phone(page)
    link(stocktake, "Its runs").click()
    expect(rows(page).locator(".run")).to_have_text([started])
    assert_is_text(rows(page))


def test_the_queues_of_keys_show_who_holds_and_who_waits(page):
    page.goto("/#/keys")
    expect(page.get_by_text("No run has a key.")).to_be_visible()
    submit(page, "lone", "refund", "quiet")
    for number in range(52):
        submit(page, f"refund-{number} {MARKUP}", "refund", MARKUP)
    busy = page.get_by_role("region", name=f"refund {MARKUP}")
    expect(busy).to_contain_text("1 of 1 in use, 51 waiting")
    expect(busy.locator(".badge")).to_have_text(["has the key", "waits", "waits", "waits", "waits"])
    assert_is_text(busy.get_by_role("heading"))
    assert_is_text(rows(busy).first)
    assert_fits_a_phone(page)

    link(busy, "See all 52").press("Enter")
    expect(rows(page)).to_have_count(50)
    link(page, "Later").press("Enter")
    expect(rows(page).locator(".number")).to_have_text(["51", "52"])
    expect(rows(page).last).to_contain_text("refund-51")

    link(page, "All keys").click()
    expect(rows(page.get_by_role("region", name="refund quiet")).get_by_role("link")).to_have_text("lone")
    quiet = page.request.get("/api/v1/keys?offset=1").json()["queues"][0]["id"]
    page.goto(f"/#/keys/{quiet}")
    expect(rows(page)).to_have_count(1)
    page.request.post("/api/v1/runs/lone/cancel", data={})
    expect(page.get_by_text("No run has this key or waits for it.")).to_be_visible()


def test_the_fleet_has_charts_that_answer_to_the_pointer_and_the_keys(page):
    for number, value in enumerate(["fine", "fine", "fine", "dented"]):
        submit(page, f"check-{number}", "inspector", value)
    submit(page, "question", "clerk", "Where is it?")
    page.goto("/#/fleet")
    assert_is_text(page.get_by_role("region", name="packer"))
    expect(page.get_by_role("region", name="clerk").locator(".cost strong")).to_have_text(re.compile(r"0\.00(45|90)"))
    agent = page.get_by_role("region", name="inspector")
    expect(rows(agent.get_by_role("table", name="Replicas"))).to_contain_text(re.compile(r"serving.*0 of \d+"))
    values = agent.locator("figcaption strong")
    totals = ["4", "1 (25%)", re.compile(r"\d m?s / .*\d m?s"), "–"]
    nothing = ["0", "0", "–", "–"]
    expect(values).to_have_text(totals)
    expect(agent.get_by_role("img", name="Failures in the last day: 1 (25%)").locator(".bars rect")).to_have_count(1)

    agent.locator(".plot").first.hover()
    expect(values).to_have_text(nothing)
    page.mouse.move(0, 0)
    expect(values).to_have_text(totals)
    agent.get_by_role("group", name="The last day of inspector").press("Home")
    expect(values).to_have_text(nothing)
    expect(agent.locator("[aria-live]")).to_contain_text("Runs 0, Failures 0")
    page.keyboard.press("Tab")
    expect(values).to_have_text(totals)
    page.keyboard.press("Enter")
    # The runs may have crossed from one half hour into the next.
    counts = rows(agent.get_by_role("table", name="Figures by half hour")).locator("td:nth-child(2)")
    expect(counts.first).to_be_visible()
    assert sum(map(int, counts.all_inner_texts())) == 4
    assert_fits_a_phone(page)


def test_messages_and_memories_are_shown_and_an_outage_is_reported(system, page):
    page.goto("/#/messages")
    expect(page.get_by_text("There are no messages.")).to_be_visible()
    system.muster("send", "--from", "packer", "courier", MARKUP)
    assert_is_text(page.get_by_role("region", name="Latest"))
    page.get_by_label("Agent").select_option("courier")
    assert_is_text(page.get_by_role("region", name="Memories"))
    page.get_by_text("History").press("Enter")
    expect(rows(page).first).to_be_visible()
    assert_fits_a_phone(page)

    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
