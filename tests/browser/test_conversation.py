"""Conversations, logs and pictures in the view of a run, and a session as a chat."""

import base64
import json
import queue
import struct
import zlib

import pytest
from actor import BREAK_OFF, Actor
from checks import MARKUP, assert_fits_a_phone, assert_is_text
from playwright.sync_api import expect

PROJECT = "chats"
MODEL = Actor


@pytest.fixture(autouse=True)
def no_turns_of_an_earlier_test():
    Actor.turns = queue.Queue()


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + bytes([60, 80 + row % 170, 200]) * width for row in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def file(name, media_type, content):
    return {"$file": {"name": name, "media_type": media_type, "base64": base64.b64encode(content).decode()}}


def finish(system, target, value, run, *options):
    system.muster("run", target, "--input", json.dumps(value), "--id", run, *options)


def open_conversation(page, run, step):
    page.goto(f"/#/runs/{run}?step={step}&tab=conversation")
    return page.get_by_role("region", name="Conversation")


def card(within, name):
    return within.get_by_role("group", name=f"Call of {name}")


def unfold(within, summary):
    fold = within.locator("details", has=within.page.locator("summary", has_text=summary)).last
    fold.locator("summary").first.click()
    return fold


def test_a_model_agent_reads_as_a_chat_with_its_calls(system, page):
    Actor.play(f"Hello {MARKUP}")
    finish(system, "helper", f"Hi {MARKUP}", "earlier", "--session", "calls")
    Actor.play([("echo", {"task": MARKUP}), (MARKUP, {}), ("echo", "{" + MARKUP), ("refund", {"task": "A-1"})])
    request = {"text": MARKUP, "photo": file(f"{MARKUP}.png", "image/png", png(200, 120))}
    system.submit("helper", request, "calls", "--session", "calls")
    chat = open_conversation(page, "calls", "helper")

    expect(card(chat, "refund")).to_contain_text("It waits for a person.")
    assert_is_text(unfold(chat, "System message"))
    assert_is_text(unfold(chat, "3 tools offered"))
    assert_is_text(unfold(chat, "Reasoning"))
    expect(unfold(chat, "1 earlier turn").locator(".said")).to_have_text([f"Hi {MARKUP}", f"Hello {MARKUP}"])
    expect(chat.get_by_role("img", name=f"{MARKUP}.png")).to_have_js_property("naturalWidth", 200)
    expect(card(chat, "echo").first.locator(".call-value")).to_have_text(['{"task":"' + MARKUP + '"}', MARKUP])
    expect(card(chat, "echo").last).to_contain_text("the arguments are not JSON")
    expect(card(chat, MARKUP)).to_contain_text("there is no tool")

    Actor.play(f"Paid. {MARKUP}")
    system.muster("runs", "approve", "calls", "--input", '{"task": "A-2"}', "--by", MARKUP)
    expect(card(chat, "refund")).to_contain_text(f'Approved with other arguments by {MARKUP}{{"task":"A-2"}}')
    expect(chat.locator(".turn").last).to_contain_text(f"Paid. {MARKUP}")
    expect(chat.locator(".turn").last).to_contain_text("actor<b>1</b>1,000 in, 100 outcost 0.0045")
    expect(chat.locator("header")).to_contain_text("2 model calls2,000 in, 200 outcost 0.0090")
    expect(chat.get_by_text(f"Be kind. {MARKUP}")).to_be_visible()
    expect(chat).not_to_contain_text('"Ok"')
    assert_is_text(chat)
    assert_fits_a_phone(page)
    card(chat, "refund").get_by_role("link", name="Open its run").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("refund")


def test_text_streams_in_and_gives_way_to_the_stored_turn(system, page):
    first, second = queue.Queue(), queue.Queue()
    Actor.play(first, second)
    first.put("🤔 Let me ")
    system.submit("jury", "Guilty?", "streams")
    chat = open_conversation(page, "streams", "leader.1")
    draft = chat.locator(".streaming")
    expect(draft).to_have_text("🤔 Let me")
    page.reload()
    expect(draft).to_have_text("🤔 Let me")
    first.put(f"see {MARKUP}")
    expect(draft).to_have_text(f"🤔 Let me see {MARKUP}")
    first.put(None)
    second.put('{"verdict": ')
    expect(draft).to_have_text('{"verdict":')
    expect(chat.locator(".turn")).to_contain_text([f"🤔 Let me see {MARKUP}"])
    second.put('"no"}')
    second.put(None)
    expect(chat.locator(".turn").last).to_contain_text("Muster to the modelThat answer cannot be used")
    expect(chat.locator(".turn .from-assistant .said")).to_have_text([f"🤔 Let me see {MARKUP}", '{"verdict":"no"}'])
    expect(draft).to_be_hidden()


def test_an_agents_draft_has_only_the_text_of_its_latest_turn(system, page):
    first, lost, second = queue.Queue(), queue.Queue(), queue.Queue()
    Actor.play(first, lost, second)
    for piece in ["🤔🤔 Looking.", [("echo", {"task": "x"})], None]:
        first.put(piece)
    lost.put("This is lost")
    second.put("Found ")
    system.submit("helper", "Look", "draft")
    chat = open_conversation(page, "draft", "helper")
    draft = chat.locator(".from-assistant > .said > .streaming")
    expect(draft).to_have_text("This is lost")
    lost.put(BREAK_OFF)
    expect(draft).to_have_text("Found")
    second.put("it.")
    expect(draft).to_have_text("Found it.")
    second.put(None)
    expect(chat.locator(".turn .from-assistant > .said > .words")).to_have_text(["🤔🤔 Looking.", "Found it."])
    expect(draft).to_be_hidden()


def test_a_team_shows_its_delegations_and_a_worker_its_text_and_operations(system, page):
    Actor.play([("scribe", {"task": MARKUP}), ("scribe", {"task": f"fail {MARKUP}"})], '{"verdict": "fine"}')
    system.submit("jury", MARKUP, "team")
    chat = open_conversation(page, "team", "leader.1")
    expect(chat.locator(".turn").last).to_contain_text("fine")
    expect(card(chat, "scribe").last).to_contain_text("The member failed")
    assert_is_text(chat)

    card(chat, "scribe").first.get_by_role("link", name="Open its step").click()
    chat = page.get_by_role("region", name="Conversation").filter(has_text="from its own code")
    expect(chat.locator(".said > .streaming")).to_have_text(f"Draft of {MARKUP}")
    expect(card(chat, "echo").locator(".call-value")).to_have_text(["Is it right?", "Is it right?"])

    page.goto("/#/runs/team?step=scribe.2")
    logs = page.get_by_role("region", name="Logs").last
    expect(logs.get_by_role("group", name="Traceback")).to_contain_text(f"ValueError: fail {MARKUP}")
    expect(logs.get_by_role("group", name="Printed lines")).to_contain_text(f"writing fail {MARKUP}")
    assert_is_text(logs)
    assert_fits_a_phone(page)


def test_a_failed_first_call_shows_the_request_and_the_error(system, page):
    Actor.play(400)
    system.submit("helper", MARKUP, "refused")
    chat = open_conversation(page, "refused", "helper")
    assert_is_text(chat.get_by_role("alert"))
    expect(chat.locator(".from-user .said")).to_have_text(MARKUP)
    expect(chat).to_contain_text("only the request is known")


def test_a_long_conversation_is_paged(system, page):
    Actor.play(*[[("nothing", {"number": number})] for number in range(55)], "At last")
    finish(system, "helper", "Go on", "long")
    chat = open_conversation(page, "long", "helper")
    expect(chat.locator(".turn")).to_have_count(50)
    expect(chat.locator("header")).to_contain_text("56 model calls")
    chat.get_by_role("button", name="Show more turns").click()
    expect(chat.locator(".turn")).to_have_count(56)
    expect(chat.get_by_role("button", name="Show more turns")).to_be_hidden()


def test_images_are_pictures_by_their_content_and_run_no_script(system, page):
    bait = f"{system.url}/healthz?bait"
    svg = f"""<svg xmlns="http://www.w3.org/2000/svg" width="90" height="40" onload="fetch('{bait}')">
        <script>fetch('{bait}')</script><image href="{bait}"/><rect width="90" height="40" fill="teal"/></svg>"""
    files = [
        file("chart.svg", "image/svg+xml", svg.encode()),
        file("mislabelled.jpg", "text/html", png(900, 600)),
        file("page.png", "image/png", f"<html>{svg}</html>".encode()),
        file("broken.png", "image/png", png(5, 5)[:12]),
        file("paper.pdf", "application/pdf", b"%PDF-1.4"),
    ]
    requests = []
    page.context.on("request", lambda request: requests.append(request.url))
    finish(system, "echo", files, "pictures", "--session", "pictures")
    page.goto("/#/sessions/pictures")
    answer = page.locator(".from-assistant")
    expect(answer.get_by_role("img", name="chart.svg")).to_have_js_property("naturalWidth", 90)
    expect(answer.get_by_role("img")).to_have_count(2)
    expect(answer.locator("button.file")).to_have_count(5)
    large = answer.get_by_role("img", name="mislabelled.jpg")
    expect(large).to_have_js_property("naturalWidth", 900)
    small = large.bounding_box()["width"]
    answer.locator("button.picture").last.press("Enter")
    assert large.bounding_box()["width"] > small
    assert_fits_a_phone(page)
    assert bait not in requests


def test_a_session_is_a_chat_whose_waits_are_answered_in_place(system, page):
    session = f"ada/{MARKUP}"
    answer = queue.Queue()
    Actor.play([("ask", {"question": f"Which? {MARKUP}"})], [("refund", {"task": MARKUP})], answer, 400)
    system.submit("helper", f"Broken {MARKUP}", "chat-1", "--session", session)
    page.goto("/#/runs/chat-1")
    page.get_by_role("link", name=session).first.click()
    assert_is_text(page.get_by_role("heading", level=1))
    run = page.get_by_role("article", name="Run chat-1")
    run.get_by_role("textbox", name="Answer").fill(f"The kettle {MARKUP}")
    run.get_by_role("button", name="Send the answer").click()
    run.get_by_label("Reason").fill(MARKUP)
    run.get_by_role("button", name="Approve", exact=True).click()
    answer.put("It is ")
    expect(run.locator(".streaming")).to_have_text("It is")
    answer.put(f"paid {MARKUP}")
    answer.put(None)
    expect(run.locator("> .totals")).to_contain_text("complete")
    said = [f"Broken {MARKUP}", f"Which? {MARKUP}", f"The kettle {MARKUP}", f"It is paid {MARKUP}"]
    expect(run.locator(".said")).to_have_text(said)
    expect(run).to_contain_text(f"Approved by operator: {MARKUP}")
    expect(run.locator("> .totals")).to_contain_text("cost 0.0135")
    expect(unfold(run, "Tool calls").locator(".call-name")).to_have_text(["ask", "refund"])

    system.submit("helper", MARKUP, "chat-2", "--session", session)
    assert_is_text(page.get_by_role("article", name="Run chat-2").get_by_role("alert"))
    assert_fits_a_phone(page)
    run.get_by_role("link", name="Open the run").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("helper")


def test_a_long_session_opens_at_its_end_and_pages_back(system, page):
    for number in range(25):
        body = {"target": "echo", "input": f"Message {number}", "session_id": "long"}
        assert page.request.post("/api/v1/runs", data=body).status == 202
    page.goto("/#/sessions/long")
    requests = page.locator(".from-user .said")
    expect(page.locator(".from-assistant .said")).to_have_count(20)
    expect(requests.last).to_be_in_viewport()
    page.get_by_role("button", name="Show earlier runs").click()
    expect(requests).to_have_text([f"Message {number}" for number in range(25)])
    expect(page.get_by_role("button", name="Show earlier runs")).to_be_hidden()

    page.goto("/#/sessions/unknown")
    expect(page.get_by_text("This session has no runs.")).to_be_visible()
