"""The replays that `muster replay` makes, on the web page."""

import json
import os
import re
import subprocess

import pytest
from checks import MARKUP, assert_fits_a_phone, assert_is_text
from playwright.sync_api import expect
from system import DEADLINE, Parrot

PROJECT = "helpdesk"
TOPICS = ["same", "reworded", "urgent", "misfiled", "refused", "curious", "hasty"]


class Sorter(Parrot):
    """Sorts every ticket alike. When it is told to be keen, it departs from that as the ticket's first word says."""

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        topic = next(topic for topic in TOPICS if f"{topic}:" in json.dumps(messages[1]))
        quirk = topic if "be keen" in json.dumps(messages[0]) else None
        if quirk == "refused":
            self.send_response(400)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": MARKUP}}).encode())
            return
        answer = {"queue": "billing", "urgent": False, "reply": "We will look into your invoice this week."}
        answer |= {
            "reworded": {"reply": f"We will correct your invoice this week. {MARKUP}", MARKUP: 1},
            "urgent": {"urgent": True},
            "misfiled": {"queue": MARKUP},
        }.get(quirk, {})
        delta = {"content": json.dumps(answer)}
        looks_up = quirk == "curious" or (topic == "hasty" and not quirk)
        if looks_up and messages[-1]["role"] == "user":
            call = {"name": "lookup", "arguments": json.dumps({"task": MARKUP})}
            delta = {"tool_calls": [{"index": 0, "id": "c0", "function": call}]}
        self.reply(delta)


MODEL = Sorter


def start_replay(system, *args):
    command = [os.environ["MUSTER"], "replay", *args, "--yes", "--json"]
    return subprocess.Popen(command, cwd=system.folder, env=system.env, stdout=subprocess.PIPE)


@pytest.fixture(scope="module")
def replay(shared_system):
    for topic in TOPICS:
        shared_system.muster("run", "ticket", "--input", json.dumps(f"{topic}: {MARKUP}"), "--id", topic)
    command = start_replay(shared_system, "sorter", "--with", "keen-sorter", "--judge", "judge")
    return json.loads(command.communicate(timeout=DEADLINE)[0])["replay_id"]


def cases(page):
    return page.get_by_role("list", name="Cases").get_by_role("button")


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def finding(page, name):
    return page.get_by_role("group", name="Findings").get_by_role("button", name=re.compile(f"^{name}:"))


def open_case(page, topic):
    cases(page).filter(has_text=f"{topic}:").click()
    expect(part(page, "Input")).to_contain_text(f"{topic}:")


def test_with_no_replay_the_page_says_how_to_make_one(page):
    page.goto("/#/replays")
    expect(page.get_by_text("muster replay AGENT", exact=True)).to_be_visible()
    page.goto("/#/replays/nobody")
    expect(page.get_by_role("alert")).to_contain_text("nobody")


def test_the_summary_filters_the_cases(page, replay):
    page.goto("/#/replays")
    expect(page.get_by_role("row", name=replay)).to_contain_text("fails: 1")
    page.get_by_role("link", name=replay).click()
    expect(cases(page)).to_have_count(len(TOPICS))
    expect(cases(page).first).to_contain_text("refused:")
    expect(cases(page).last).to_contain_text("same:")
    expect(page.get_by_text("mean 0.75")).to_be_visible()
    expect(page.get_by_role("row", name="Failures").get_by_role("cell").nth(1)).to_have_text("0")
    assert_is_text(part(page, "Fields that changed most"))

    for name, topic in [("breaks a contract", "misfiled"), ("flips a condition", "urgent"), ("same", "same")]:
        expect(finding(page, name)).to_have_accessible_name(f"{name}: 1")
        finding(page, name).click()
        expect(cases(page)).to_have_text([re.compile(f"{topic}:")])
    page.get_by_role("button", name="$.reply").first.click()
    expect(page.get_by_text("No case matches.")).to_be_visible()
    finding(page, "all cases").click()
    expect(part(page, "Input")).to_contain_text("reworded:")
    page.reload()
    expect(cases(page)).to_have_text([re.compile("reworded:")])


def test_a_case_shows_what_differs_side_by_side(page, replay):
    page.goto(f"/#/replays/{replay}")
    assert_is_text(part(page, "Replayed"))
    open_case(page, "misfiled")
    expect(part(page, "Contracts that would break")).to_contain_text(re.compile(r"filer.*\$\.queue"))
    open_case(page, "urgent")
    flip = part(page, "Gates and conditions that flip").get_by_role("cell")
    expect(flip).to_have_text(["page", "when steps.sort.output.urgent", "false", "true"])
    for topic, change in [("curious", "new, not made"), ("hasty", "no longer made")]:
        open_case(page, topic)
        expect(part(page, "Calls that differ")).to_contain_text(change)
        assert_is_text(part(page, "Calls that differ"))

    open_case(page, "reworded")
    output = part(page, "Output")
    expect(output.locator("del")).to_have_text(["look into"])
    expect(output.locator("ins")).to_have_text(["correct", MARKUP])
    before, after = (output.get_by_role("cell", name='"reply"').nth(index) for index in range(2))
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    assert_is_text(part(page, "Input"))
    assert_is_text(part(page, "Judge"))
    expect(part(page, "Recorded conversation")).to_contain_text("We will look into")
    expect(part(page, "Replayed conversation")).to_contain_text("We will correct")

    assert_fits_a_phone(page)
    assert before.bounding_box()["y"] < after.bounding_box()["y"]
    expect(output.get_by_role("cell", name='"queue"')).to_have_count(1)
    part(page, "Recorded").get_by_role("link").click()
    expect(page).to_have_url(re.compile(r"#/runs/reworded\?step=sort"))


def test_a_replay_is_followed_as_it_runs_and_paged_by_keyboard(system, page):
    long_text = "".join(f"line {number}\n" for number in range(40))
    texts = [long_text, *(f"text {number}" for number in range(26)), "last"]
    system.muster("run", "counts", "--input", json.dumps(texts))
    (system.folder / "hold").touch()
    with start_replay(system, "counter", "--with", "held-counter") as command:
        try:
            page.goto("/#/replays")
            page.get_by_role("row", name="held-counter").get_by_role("link").click()
            expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuemax", "28")
            expect(page.get_by_text("unfinished")).to_be_visible()
        finally:
            (system.folder / "hold").unlink()
        command.communicate(timeout=DEADLINE)
    expect(page.get_by_role("progressbar")).to_have_count(0)
    expect(page.get_by_role("heading", name="28 cases")).to_be_visible()

    cases(page).first.click()
    output = part(page, "Output")
    expect(output.locator(".changed")).to_have_text(["−line 20+line twenty", "+and a half"])
    expect(output.get_by_text("line 10")).to_have_count(0)
    output.get_by_role("button", name="Show 14 unchanged lines").first.click()
    expect(output.get_by_text("line 10")).to_have_count(2)
    expect(part(page, "Recorded conversation")).to_be_hidden()

    cases(page).last.click()
    for key, number in [("j", 26), ("ArrowDown", 27), ("k", 26), ("k", 25)]:
        page.keyboard.press(key)
        expect(page.get_by_role("heading", name=f"Case {number} of 28")).to_be_visible()
    expect(cases(page).last).to_be_focused()
