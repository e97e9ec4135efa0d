"""Tool calls that wait for approval, on the web page."""

import json

from checks import MARKUP, assert_is_text
from playwright.sync_api import expect
from test_page import button, status

PLAN = {"headline": MARKUP, "words": 300, "urgent": False, "desk": "sport", "author": {"name": "Ada", "id": 2**53 + 1}}


def test_a_call_is_edited_in_its_form_or_as_json_or_rejected(system, page):
    plan = PLAN | {"tags": ["sea"]}
    # The form has no field for `source`, and must not drop it.
    calls = [["planner", plan], ["planner", plan | {"source": "kept"}], ["checker", {"task": "claim"}]]
    system.submit("night-desk", calls, "r")
    page.goto("/#/runs/r")
    first, second, third = (page.get_by_role("article", name=f"approval r:{number}") for number in range(3))

    button(third, "Reject").click()
    expect(third.get_by_role("alert")).to_contain_text("The model reads it")
    third.get_by_label("Reason").fill("checked already")
    button(third, "Reject").click()
    expect(third).to_have_count(0)

    button(second, "Edit").click()
    assert json.loads(second.get_by_label("Arguments as JSON").input_value()) == calls[1][1]
    expect(second.get_by_label("headline")).to_be_hidden()
    button(second, "Discard the edit").click()
    button(second, "Approve").click()
    expect(second).to_have_count(0)

    assert_is_text(first.locator(".payload"))
    button(first, "Edit").click()
    expect(first.get_by_label("headline")).to_have_value(MARKUP)
    first.get_by_label("words").fill("12")
    button(first, "Approve as edited").click()
    expect(first.get_by_role("alert")).to_contain_text("$.words")
    first.get_by_label("words").fill("350")
    button(first, "Write JSON").click()
    editor = first.get_by_label("Arguments as JSON")
    assert json.loads(editor.input_value()) == plan | {"words": 350}
    editor.fill(json.dumps(plan | {"source": "no field has this"}))
    button(first, "Use the form").click()
    expect(first.get_by_role("alert").filter(has_text="cannot hold")).to_be_visible()
    editor.fill(json.dumps(plan | {"words": 400}))
    button(first, "Use the form").click()
    expect(first.get_by_label("words")).to_have_value("400")
    button(first, "Approve as edited").click()

    expect(status(page)).to_have_text("complete")
    report = json.loads(system.muster("runs", "show", "r", "--json"))
    outputs = {result["step"]: result["output"] for result in report["results"] if result["agent"] == "planner"}
    assert outputs == {"planner.1": plan | {"words": 400}, "planner.2": calls[1][1]}
    assert report["output"].endswith("rejected the call: checked already")


def test_an_edit_keeps_a_file_unless_another_is_picked(system, page):
    def file(name, base64):
        return {"$file": {"name": name, "media_type": "image/png", "base64": base64}}

    picture = {"caption": "Tide", "small": file(MARKUP, "YQ=="), "large": file("b.png", "Yg==")}
    system.submit("picture-desk", picture, "r")
    page.goto("/#/runs/r")
    button(page, "Edit").click()
    assert_is_text(page.get_by_text("Pick none to keep").first)
    page.get_by_label("large").set_input_files({"name": "c.png", "mimeType": "image/png", "buffer": b"c"})
    expect(page.get_by_label("large")).to_have_attribute("aria-busy", "false")
    button(page, "Approve as edited").click()
    expect(status(page)).to_have_text("complete")
    output = json.loads(system.muster("runs", "show", "r", "--json"))["output"]
    assert output == picture | {"large": file("c.png", "Yw==")}


def test_a_click_never_reaches_a_wait_that_has_moved_or_appeared_under_it(system, page):
    def waiting():
        return [wait["id"] for wait in page.request.get("/api/v1/waits").json()["waiting"]]

    system.submit("night-desk", [["checker", {"task": "claim"}]] * 3, "r")
    page.set_viewport_size({"width": 1280, "height": 1600})
    page.goto("/#/waits")
    first, second, third = (page.get_by_role("article", name=f"approval r:{number}") for number in range(3))
    expect(third).to_be_visible()
    place = second.bounding_box()
    button(first, "Approve").hover()
    system.muster("runs", "approve", "r:0")
    expect(first).to_have_count(0)
    assert second.bounding_box() == place
    page.mouse.move(0, 0)
    expect(page.get_by_text("Settled.")).to_have_count(0)

    # This is how the second click of a double click arrives.
    button(second, "Approve").dispatch_event("click", {"detail": 2})
    button(third, "Approve").click()
    expect(third).to_have_count(0)
    assert waiting() == ["r:1"]
