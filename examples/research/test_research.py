"""Tests the workflow with no broker and no real time. Run it with `pytest`, or as a script."""

from typing import Any

from handoffs import Hits, Note, Publication, Question, Verdict
from research import research

import muster
from muster.testing import Several, Trial

NOTES = {
    "bees": Note("bees", "Bees dance.", ["bees", "dance"], 0.7, leads=["hives", "bees"]),
    "hives": Note("hives", "Hives are warm.", [], 0.0, leads=["never read"]),
    "night": Note("night", "At night they rest.", ["night"], 0.4, leads=[]),
}
QUESTION = Question("Do bees dance at night?")


def trial(**answers: Any) -> Trial:
    targets = {
        "search": Several(Hits(["bees"]), Hits(["night"])),
        "read": lambda reading: NOTES[reading["section"]],
        "publish": Publication("published/1.md"),
    }
    return Trial(research, config={"rounds": 5, "objections": "1h"}, targets=targets, answers=answers)


def test_a_round_follows_the_leads_and_searches_for_what_is_missing() -> None:
    tried = trial(approve=Verdict(publish=True))
    brief = tried.run(QUESTION).output
    assert (brief["rounds"], brief["file"]) == ([["bees"], ["night", "hives"]], "published/1.md")
    searches = [each.input["words"] for each in tried.operations if each.target == "search"]
    assert searches == [["bees", "dance", "night"], ["night"]]


def test_nothing_is_published_if_nobody_answers() -> None:
    tried = trial()
    assert tried.run(QUESTION).output["file"] is None
    assert tried.operations[-1].name == "approve"


def test_an_objection_fails_the_run_and_so_retracts_the_brief() -> None:
    tried = trial(approve=Verdict(publish=True), objection="it is out of date")
    try:
        tried.run(QUESTION)
    except muster.Permanent as failure:
        assert failure.code == "objection"
    else:
        raise AssertionError("the run has not failed")
    assert [(each.name, each.undo) for each in tried.operations if each.undo] == [("publish", "retract")]


if __name__ == "__main__":
    test_a_round_follows_the_leads_and_searches_for_what_is_missing()
    test_nothing_is_published_if_nobody_answers()
    test_an_objection_fails_the_run_and_so_retracts_the_brief()
