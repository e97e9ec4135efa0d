"""Takes the pictures of the README and the docs from real runs, with scripted models. `make pictures` runs this."""

import os
import sys
import tempfile
from pathlib import Path

from desk import ROOT, support_desk
from playwright.sync_api import Page, expect, sync_playwright
from system import DEADLINE, newsroom

sys.path.append(str(ROOT))
from tests.tutorial.model import MODEL, scripted_model  # noqa: E402


def conversation(page: Page, folder: Path) -> None:
    # The project is named after its folder.
    folder /= "support"
    folder.mkdir()
    with (
        scripted_model() as model,
        support_desk(folder, f"MUSTER_MODEL={MODEL}\nMUSTER_BASE_URL={model.url}\n") as desk,
    ):
        desk.submit("desk", "My parcel came broken.", "message-42", "--session", "ada")
        page.goto(f"{desk.url}/#/runs/message-42")
        expect(page.get_by_role("article", name="question")).to_be_visible()
        desk.muster("runs", "answer", "message-42", "Espresso machine")
        page.get_by_role("article", name="approval").get_by_label("Your name").fill("Grace")
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.get_by_role("status", name="Status of the run")).to_have_text("complete")
        page.reload()
        expect(page.get_by_text("I am sorry about that.")).to_be_visible()
        page.get_by_role("button", name="Steps inside refund-1").click()
        expect(page.get_by_role("group", name="Steps").get_by_text("reserve").first).to_be_visible()
        page.screenshot(path=ROOT / "docs/start/conversation.png")


def escalation(page: Page, folder: Path) -> None:
    with newsroom(folder) as system:
        system.submit("story", {"topic": "The harbour bridge reopens"}, "bridge")
        page.goto(f"{system.url}/#/runs/bridge")
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.get_by_role("button", name="Correct the payload")).to_be_visible()
        page.reload()
        expect(page.get_by_role("button", name="Correct the payload")).to_be_visible()
        expect(page.get_by_role("region", name="Details")).to_be_visible()
        page.screenshot(path=ROOT / "docs/start/run.png")


def main() -> None:
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"])
        for take in (conversation, escalation):
            with tempfile.TemporaryDirectory() as folder:
                take(browser.new_page(viewport={"width": 1280, "height": 900}, locale="en-US"), Path(folder))


if __name__ == "__main__":
    main()
