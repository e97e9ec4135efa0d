"""The support desk's chat page, with a scripted model."""

import json
import queue
import sys

import pytest
from desk import ROOT, support_desk
from playwright.sync_api import expect
from system import DEADLINE
from test_page import MARKUP, button

sys.path.append(str(ROOT))
from tests.tutorial.model import MODEL, scripted_model  # noqa: E402

BREAK_OFF, FINISH = object(), object()


@pytest.fixture
def model():
    with scripted_model() as model:
        yield model


@pytest.fixture
def system(request, tmp_path, model):
    env_file = getattr(request, "param", f"MUSTER_MODEL={MODEL}\nMUSTER_BASE_URL={model.url}\n")
    with support_desk(tmp_path, env_file) as desk:
        yield desk


def dictate(model):
    """Returns a queue. The model sends each piece only once it is put there, and FINISH sends the rest of its text."""
    pieces = queue.Queue()

    def dictated(text):
        while (piece := pieces.get(timeout=DEADLINE)) is not FINISH:
            if piece is BREAK_OFF:
                raise ConnectionError
            text = text.removeprefix(piece)
            yield piece
        yield text

    model.pieces = dictated
    return pieces


def say(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def lines(page):
    return page.locator("article :is(.desk, .customer):not(.draft)")


def test_a_customer_chats_through_a_question_a_refund_and_its_approval(system, model, page):
    pieces = dictate(model)
    request = f"It is broken {MARKUP}"
    page.goto(system.chat_url)
    say(page, request)
    conversation = [request, f"You wrote: {request} Which item is it?"]
    expect(lines(page)).to_have_text(conversation)
    page.reload()
    button(page, "Espresso machine").click()
    conversation.append("Espresso machine")
    expect(page.get_by_text("Waiting for a member of our staff")).to_be_visible()
    expect(lines(page)).to_have_text(conversation)
    assert system.refunds() == "A-2: 480 reserved, 0 paid"

    staff = page.context.new_page()
    staff.goto(f"{system.url}/#/waits")
    expect(staff.locator(".payload")).to_contain_text("Espresso machine")
    button(staff, "Approve").click()

    draft = page.locator(".draft")
    pieces.put("This is lost. ")
    expect(draft).to_have_text("This is lost.")
    pieces.put(BREAK_OFF)
    pieces.put("I am ")
    expect(draft).to_have_text("I am")
    pieces.put("sorry ")
    expect(draft).to_have_text("I am sorry")
    page.reload()
    expect(draft).to_have_text("I am sorry")
    pieces.put(MARKUP)
    expect(draft).to_have_text(f"I am sorry {MARKUP}")
    pieces.put(FINISH)
    conversation.append(f"I am sorry {MARKUP}about that. Paid back $480 for order A-2.")
    expect(lines(page)).to_have_text(conversation)
    expect(draft).to_have_count(0)
    assert system.refunds() == "A-2: 480 reserved, 480 paid"

    [follow_up] = json.loads(system.muster("runs", "list", "--target", "follow_up", "--json"))["runs"]
    system.muster("runs", "wake", follow_up["run_id"])
    conversation.append("Hello Ada, you wrote to us two days ago. Is everything all right now?")
    expect(lines(page)).to_have_text(conversation)
    page.reload()
    expect(lines(page)).to_have_text(conversation)
    expect(page.locator("article p *")).to_have_count(0)

    staff.goto(f"{system.url}/#/sessions/ada")
    expect(staff.locator(".from-user .said")).to_contain_text([request, "Espresso machine"])
    expect(staff.locator(".from-assistant .said")).to_have_text([conversation[1], *conversation[3:]])
    staff.get_by_text("Approved by operator").click()
    expect(staff.locator("details[open]")).to_contain_text("480")
    staff.get_by_text("Tool calls").first.click()
    expect(staff.get_by_role("group", name="Call of refund")).to_contain_text("Paid back $480 for order A-2.")
    expect(staff.get_by_role("group", name="Call of orders")).to_contain_text("Kettle")

    with page.expect_navigation():
        page.get_by_label("Pretend to be").select_option("Grace")
    say(page, "Hello.")
    pieces.put(FINISH)
    expect(lines(page)).to_have_text(["Hello.", "You wrote: Hello. You have ordered: Milk jug, Roaster."])


def test_messages_wait_behind_a_refund_until_it_is_withdrawn(system, page):
    page.goto(system.chat_url)
    say(page, "It is broken.")
    button(page, "Espresso machine").click()
    expect(page.get_by_text("Waiting for a member of our staff")).to_be_visible()
    # A browser opens at most six connections to a server, so a stream for each of these would block the page.
    for number in range(8):
        say(page, f"Hello {number}?")
        expect(page.get_by_text("Waiting for its turn")).to_have_count(number + 1)
    button(page, "Never mind").click()
    expect(page.get_by_text("You have ordered")).to_contain_text([f"Hello {number}?" for number in range(8)])
    expect(page.locator(".note:visible")).to_have_text(["Cancelled."])
    assert system.refunds() == "no refunds"


@pytest.mark.parametrize("system", [""], indirect=True)
def test_it_says_what_to_set_until_there_is_a_model(system, model, page):
    page.goto(system.chat_url)
    expect(page.get_by_role("alert")).to_contain_text("set MUSTER_MODEL")
    say(page, "Hello.")
    expect(lines(page)).to_have_text(["Hello."])

    (system.folder / ".env").write_text(f"MUSTER_MODEL={MODEL}\nMUSTER_BASE_URL={model.url}\n")
    expect(lines(page).last).to_contain_text("You have ordered: Kettle")
    expect(page.get_by_role("alert")).to_have_count(0)
