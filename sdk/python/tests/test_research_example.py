"""examples/research, run for real on this project's docs."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from system import System

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/research"


@pytest.fixture(scope="module")
def system(tmp_path_factory: pytest.TempPathFactory) -> Iterator[System]:
    system = System(tmp_path_factory.mktemp("research"))
    shutil.copytree(EXAMPLE, system.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "published"))
    manifest = (EXAMPLE / "muster.toml").read_text().replace('"python3"', json.dumps(sys.executable))
    system.write("muster.toml", manifest.replace("../..", str(ROOT)))
    system.env.pop("DOCS", None)
    try:
        system.start_dev()
        yield system
    finally:
        system.close()


def test_it_passes_its_check_and_its_own_tests(system: System) -> None:
    system.muster("check")
    assert (system.folder / "contracts.lock").read_text() == (EXAMPLE / "contracts.lock").read_text()
    done = system.run(sys.executable, "test_research.py")
    assert done.returncode == 0, done.stderr


def test_different_questions_take_different_rounds_and_branches(system: System) -> None:
    questions = ["What happens when a worker dies?", "How do I rotate keys?", "Which MCP secrets and webhook notices?"]
    questions += ["What is a lease?", "How do escalations reach a webhook, and when does a contract need a migration?"]
    runs = [system.submit("research", {"text": text}) for text in questions]
    nothing = system.submit("research", {"text": "zebra marmalade"})
    assert (nothing.output()["rounds"], list(nothing.steps())) == ([], ["research", "search 1"])

    briefs = [run.wait("question")["payload"] for run in runs]
    assert "reference/workers.md#when-a-worker-dies" in briefs[0]["rounds"][0]
    assert "operations/deployment.md#rotating-keys" in briefs[1]["rounds"][0]
    assert len({len(brief["rounds"]) for brief in briefs}) > 1
    assert len({len(sections) for brief in briefs for sections in brief["rounds"]}) > 1
    for run, brief in zip(runs, briefs, strict=True):
        reads = [step for step in run.steps() if step.startswith("read ")]
        assert len(reads) == sum(map(len, brief["rounds"]))
        system.muster("runs", "answer", run.id, "--input", '{"publish": false}')
        assert run.output() == brief


def test_a_brief_is_published_if_a_person_agrees_and_retracted_on_an_objection(system: System) -> None:
    kept, retracted = [system.submit("research", {"text": "How do I rotate keys?"}) for _ in range(2)]
    for run in (kept, retracted):
        system.http(f"/waits/{run.wait('question')['id']}/answer", {"input": {"publish": True}})
        run.is_suspended_on("objection")
    assert len(list(system.folder.glob("published/*"))) == 2

    system.muster("runs", "wake", kept.id)
    retracted.signal("objection", "it is out of date")
    assert retracted.ends("failed")["errors"][-1]["code"] == "objection"
    file = system.folder / kept.output()["file"]
    assert (list(system.folder.glob("published/*")), "muster keys rotate" in file.read_text()) == ([file], True)
