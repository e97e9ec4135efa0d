"""The graph of a run. Its geometry is measured in the browser."""

import json
import re
from itertools import pairwise

import pytest
from checks import MARKUP, assert_fits_a_phone, assert_is_text
from playwright.sync_api import expect

PROJECT = "harbour"

# Walks along each edge on the screen. It gives the nodes at its ends, and the cards and edges that it runs over.
TRACE_EDGES = """() => {
  const boxOf = (node) => [node.dataset.key, node.getBoundingClientRect()];
  const cards = [...document.querySelectorAll(".graph-node")].map(boxOf);
  const frames = [...document.querySelectorAll(".graph-frame")].map(boxOf);
  const boxes = new Map([...cards, ...frames]);
  const name = (key) => document.querySelector(`.graph-node[data-key="${CSS.escape(key)}"] strong`).textContent;
  const isIn = ({ x, y }, box, by) => Math.max(box.left - x, x - box.right, box.top - y, y - box.bottom) < by;
  const touched = (point) => [...boxes].filter(([, box]) => isIn(point, box, 2) && !isIn(point, box, -2));
  return [...document.querySelectorAll(".graph-edge > :first-child")].map((edge) => {
    const at = (length) => edge.getPointAtLength(length).matrixTransform(edge.getScreenCTM());
    const length = edge.getTotalLength();
    const points = Array.from({ length: Math.floor(length / 3) }, (_, index) => at(3 * index));
    return {
      ends: [at(0), at(length)].map((point) => touched(point).map(([key]) => name(key)).join(" and ")),
      behind: cards.filter(([, box]) => points.some((point) => isIn(point, box, -2))).map(([key]) => name(key)),
      points: points.map(({ x, y }) => [x, y]),
    };
  });
}"""


@pytest.fixture(autouse=True)
def desktop(page):
    page.set_viewport_size({"width": 1360, "height": 900})


def graph(page):
    return page.get_by_role("group", name="Steps", exact=True)


def step(page, name):
    return graph(page).locator(".graph-step").filter(has=page.locator("strong").get_by_text(name, exact=True))


def toggle(page, name):
    return graph(page).get_by_role("button", name=f"Steps inside {name}", exact=True)


def edges(page):
    """The pairs of nodes that an edge joins on the screen. No edge may run behind a card."""
    traced = page.evaluate(TRACE_EDGES)
    assert [edge["behind"] for edge in traced] == [[]] * len(traced)
    return {tuple(edge["ends"]) for edge in traced}


def crossings(page):
    """The pairs of edges with no end in common that come within two pixels of each other."""
    traced = page.evaluate(TRACE_EDGES)
    return [
        (one["ends"], other["ends"])
        for index, one in enumerate(traced)
        for other in traced[:index]
        if not set(one["ends"]) & set(other["ends"])
        and any(abs(x - u) < 2 and abs(y - v) < 2 for x, y in one["points"] for u, v in other["points"])
    ]


def is_inside(inner, outer):
    box, room = inner.bounding_box(), outer.bounding_box()
    return all(
        room[start] <= box[start] and box[start] + box[size] <= room[start] + room[size]
        for start, size in [("x", "width"), ("y", "height")]
    )


def is_in_view(page, name):
    return is_inside(step(page, name), page.locator(".graph-viewport"))


def frame(page, name):
    return page.locator(f""".graph-frame[data-key$='"{name}"]']""")


def look(page, name):
    return step(page, name).locator(".graph-name svg").get_attribute("data-icon")


def test_five_steps_fit_are_live_and_run_downwards_on_a_phone(system, page):
    names = ["announce", "guide", "unload", "count", "bill"]
    chain = set(pairwise(names))
    (system.folder / "hold").touch()
    system.submit("five", MARKUP, "five")
    page.goto("/#/runs/five")
    expect(step(page, "unload")).to_contain_text("running")
    expect(step(page, "unload")).to_contain_text("<b>bold</b>")
    expect(page.locator("b")).to_have_count(0)
    assert all(is_in_view(page, name) for name in names)
    assert edges(page) == chain
    expect(step(page, "unload")).to_have_accessible_description("After guide. Before count.")

    step(page, "guide").click()
    expect(step(page, "guide")).to_have_attribute("aria-pressed", "true")
    assert all(is_in_view(page, name) for name in names)
    step(page, "count").focus()
    (system.folder / "hold").unlink()
    expect(step(page, "bill")).to_contain_text("complete")
    expect(step(page, "count")).to_be_focused()
    expect(step(page, "unload")).to_contain_text("confidence 0.86")
    expect(step(page, "guide")).not_to_contain_text("confidence")

    page.set_viewport_size({"width": 375, "height": 700})
    expect(step(page, "bill")).to_have_css("width", "156px")
    assert_fits_a_phone(page)
    tops = [step(page, name).bounding_box()["y"] for name in names]
    assert tops == sorted(set(tops))
    assert all(is_in_view(page, name) for name in names)
    assert edges(page) == chain


def test_edges_are_untangled_and_arrow_keys_follow_them(system, page):
    system.submit("tangled", ["good", "bad", "good"], "tangled")
    page.goto("/#/runs/tangled")
    expect(step(page, "inspect")).to_contain_text(re.compile("3 of 3 items.*partial1 failed"))
    expect(step(page, "tide")).to_contain_text("suspended")
    needs = {"after-a": ["a"], "after-b": ["b"], "inspect": ["after-a"], "tide": ["after-b"], "horn": ["b"]}
    needs |= {"berth": ["a"], "sail": ["inspect", "tide", "horn", "berth"]}
    assert edges(page) == {(needed, name) for name, all_needed in needs.items() for needed in all_needed}
    assert crossings(page) == []
    assert len({look(page, name) for name in ["a", "inspect", "tide", "horn", "berth"]}) == 5

    step(page, "a").focus()
    for key, name in [("Down", "b"), ("Up", "a"), ("Up", "a")]:
        page.keyboard.press(f"Arrow{key}")
        expect(step(page, name)).to_be_focused()
    step(page, "tide").focus()
    for key, name in [("ArrowLeft", "after-b"), ("ArrowRight", "tide"), ("ArrowRight", "sail"), ("Home", "a")]:
        page.keyboard.press(key)
        expect(step(page, name)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Zoom out")).to_be_focused()


def test_a_long_graph_pans_zooms_and_keeps_its_place(system, page):
    system.submit("long", "ship", "long")
    page.goto("/#/runs/long")
    expect(step(page, "s11")).to_contain_text("suspended")
    assert is_in_view(page, "s11") and not is_in_view(page, "s1")

    # A drag that begins on a step does not choose it.
    before = step(page, "s9").bounding_box()
    page.mouse.move(before["x"] + 20, before["y"] + 20)
    page.mouse.down()
    page.mouse.move(before["x"] + 320, before["y"] + 20, steps=3)
    page.mouse.up()
    dragged = step(page, "s9").bounding_box()
    assert dragged["x"] == pytest.approx(before["x"] + 300, abs=1)
    expect(step(page, "s9")).to_have_attribute("aria-pressed", "false")
    system.muster("runs", "signal", "long", "go")
    expect(step(page, "s12")).to_contain_text("complete")
    assert step(page, "s9").bounding_box()["x"] == pytest.approx(dragged["x"], abs=1)

    page.keyboard.press("Home")
    assert is_in_view(page, "s1") and not is_in_view(page, "s12")
    page.keyboard.press("Shift+ArrowRight")
    assert not is_in_view(page, "s1")
    page.get_by_role("button", name="Fit the graph").click()
    assert is_in_view(page, "s1") and is_in_view(page, "s12")
    fitted = step(page, "s6").bounding_box()["width"]
    page.keyboard.press("+")
    assert step(page, "s6").bounding_box()["width"] == pytest.approx(fitted * 1.25, abs=1)

    scale = page.locator(".graph-scale")
    zoomed = scale.inner_text()
    step(page, "s6").hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(scale).not_to_have_text(zoomed)
    page.set_viewport_size({"width": 1360, "height": 400})
    step(page, "s6").hover()
    scrolled = page.evaluate("scrollY")
    page.mouse.wheel(0, 60)
    expect(page.locator("html")).not_to_have_js_property("scrollTop", scrolled)


def test_a_finger_scrolls_the_page_and_two_fingers_zoom(system, page):
    system.submit("long", "ship", "touched")
    page.set_viewport_size({"width": 375, "height": 700})
    device = page.context.new_cdp_session(page)
    device.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})
    page.goto("/#/runs/touched")
    expect(step(page, "s11")).to_contain_text("suspended")
    step(page, "s5").evaluate("step => step.scrollIntoView({ block: 'center' })")

    def touch(*moments):
        for number, fingers in enumerate(moments):
            points = [{"x": x, "y": y} for x, y in fingers]
            kind = "touchMove" if number else "touchStart"
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    touch(*([(180 - apart, 350), (180 + apart, 350)] for apart in range(40, 61, 10)))
    expect(page.locator(".graph-scale")).to_have_text("150%")
    scrolled = page.evaluate("scrollY")
    touch(*([(180, y)] for y in range(400, 200, -40)))
    expect(page.locator("html")).not_to_have_js_property("scrollTop", scrolled)


def test_a_team_has_edges_from_a_turn_to_its_delegations_and_on(system, page):
    system.submit("bridge", [["clerk", {"task": "log"}], ["pilot", {"task": "steer"}]], "team")
    page.goto("/#/runs/team")
    expect(step(page, "leader.2")).to_contain_text("complete")
    members = ["clerk.1", "pilot.1"]
    assert edges(page) == {("leader.1", name) for name in members} | {(name, "leader.2") for name in members}
    assert look(page, "leader.1") != look(page, "clerk.1")


def test_operations_are_grouped_with_their_handler(system, page):
    system.submit("master", {"signal": MARKUP}, "code")
    page.goto("/#/runs/code")
    expect(step(page, "rope-1")).to_contain_text("suspended")
    system.muster("runs", "wake", "code")
    expect(step(page, "too-late")).to_contain_text("suspended")
    assert_is_text(graph(page))
    assert edges(page) == {("log", "rope-0"), ("log", "rope-1"), ("rope-0", "race"), ("rope-1", "race")}
    assert all(is_inside(step(page, name), frame(page, "race")) for name in [MARKUP, "too-late"])
    assert is_inside(frame(page, "race"), frame(page, "master"))
    expect(step(page, "log")).to_have_accessible_description("Part of master. Before rope-0, rope-1.")
    toggle(page, "master").click()
    expect(step(page, "log")).to_have_count(0)
    expect(step(page, "master")).to_contain_text("4 operations")


def test_undos_follow_the_failure(system, page):
    system.submit("refused", "ship", "refused")
    page.goto("/#/runs/refused")
    expect(step(page, "undo:reserve")).to_contain_text("complete")
    assert edges(page) == {("reserve", "hire"), ("hire", "inspect"), ("inspect", "Undo"), ("undo:hire", "undo:reserve")}
    assert is_in_view(page, "inspect")


def test_many_operations_are_bundled(system, page):
    system.submit("master", {"signal": "go", "side_by_side": 300, "in_sequence": 12}, "many")
    page.goto("/#/runs/many")
    expect(step(page, "297 more")).to_contain_text("297 suspended")
    system.muster("runs", "wake", "many")
    expect(step(page, "too-late")).to_contain_text("suspended")
    assert edges(page) == {("log", "311 more"), ("311 more", "crate-11"), ("crate-11", "race")}
    step(page, "311 more").click()
    expect(step(page, "rope-0")).to_be_focused()
    assert {("log", "rope-9"), ("log", "290 more"), ("290 more", "11 more"), ("11 more", "crate-11")} < edges(page)

    page.goto("/#/runs")
    page.set_viewport_size({"width": 640, "height": 900})
    page.goto("/#/runs/many")
    expect(step(page, "go")).to_be_visible()
    assert is_in_view(page, "go") and not is_in_view(page, "log")
    page.goto("/#/runs/many?step=crate-5")
    expect(step(page, "crate-5")).to_have_attribute("aria-pressed", "true")
    assert is_in_view(page, "crate-5")


def test_nested_runs_open_in_place_and_stay_live(system, page):
    system.submit("arrival", "ship", "nested")
    page.goto("/#/runs/nested")
    toggle(page, "clear").click()
    toggle(page, "stamped").press("Enter")
    expect(step(page, "ink")).to_contain_text("suspended")
    expect(toggle(page, "stamped")).to_be_focused()
    assert edges(page) == {("clear", "moor"), ("declare", "stamped"), ("ink", "press")}
    assert is_inside(step(page, "ink"), frame(page, "stamped"))
    assert is_inside(frame(page, "stamped"), frame(page, "clear"))

    system.muster("runs", "signal", "nested", "ink", "--input", json.dumps(MARKUP))
    expect(step(page, "press")).to_contain_text("complete")
    step(page, "press").click()
    expect(step(page, "press")).to_have_attribute("aria-pressed", "true")
    page.reload()
    expect(step(page, "press")).to_have_attribute("aria-pressed", "true")
    toggle(page, "clear").click()
    expect(step(page, "press")).to_have_count(0)
