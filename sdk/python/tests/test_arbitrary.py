"""Generated types and values go through a real system, against the contracts that the types export.

MUSTER_SEED picks the seed, or several with commas between them.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from arbitrary import CHECKPOINT, INPUT, NOT_SENT, OUTPUT, Sample, cases, fingerprint, is_written_as
from conftest import Project

SEEDS = os.environ.get("MUSTER_SEED", "1").split(",")
AGENTS = [(family, way) for family in ("plain", "pydantic") for way in (OUTPUT, INPUT, CHECKPOINT)]
SIDES = {OUTPUT: "produces", INPUT: "accepts"}


def declare(project: Project, seed: str, family: str, way: str) -> str:
    """Exports the agent's contract, and returns its table."""
    command = [sys.executable, str(Path(__file__).with_name("arbitrary_agent.py")), seed, family, way]
    table = f"[agents.{family}-{way}]\nworker = {json.dumps(command)}\nconcurrency = 16\n"
    if way not in SIDES:
        return table
    exported = project.run(*command, "--contract", SIDES[way])
    assert exported.returncode == 0, exported.stderr
    project.write(f"contracts/{family}-{way}/1.0.0.json", exported.stdout)
    return table + f'{SIDES[way]} = "{family}-{way}@1"\n'


def is_right(way: str, name: str, sample: Sample, result: Any) -> bool:
    if way in sample.refused:
        path = "at $" if way == CHECKPOINT else f"$.{name}[0]"
        return result["status"] != "complete" and path in json.dumps(result)
    if result["status"] != "complete":
        return False
    if way == OUTPUT:
        return is_written_as(result["output"][name], [sample.written])
    expected = fingerprint(sample.value)
    return bool(result["output"] == (expected if way == INPUT else [expected, expected]))


def faults_of(project: Project, seed: str, family: str, way: str) -> list[str]:
    made = cases(seed, family)
    sent = [
        (index, *case) for index, case in enumerate(made.samples) if way != INPUT or NOT_SENT not in case[1].refused
    ]
    inputs = [{name: [sample.read]} if way == INPUT else index for index, name, sample in sent]
    results = project.batch(f"{family}-{way}", inputs)
    return [
        f"{family} {name} as {way}: {made.types[name]}\n  {sample!a}\n  gave {json.dumps(result)}"
        for (_, name, sample), result in zip(sent, results, strict=True)
        if not is_right(way, name, sample, result)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_value_arrives_as_it_was_unless_it_cannot_be_kept(project: Project, seed: str) -> None:
    with ThreadPoolExecutor(len(AGENTS)) as pool:
        tables = pool.map(lambda agent: declare(project, seed, *agent), AGENTS)
        project.write("muster.toml", 'name = "test"\n' + "".join(tables))
        faults = [
            fault for found in pool.map(lambda agent: faults_of(project, seed, *agent), AGENTS) for fault in found
        ]
    if faults:
        pytest.fail(f"MUSTER_SEED={seed} has {len(faults)} faults:\n" + "\n".join(faults), pytrace=False)
