"""A real system for the tests that need one. MUSTER_BIN is the folder of the built programs."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

import muster


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder, self.program = folder, Path(os.environ["MUSTER_BIN"], "muster")
        foreign = ("NATS_URL", "MUSTER_", "OTEL_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env["PYTHONPATH"] = str(Path(muster.__file__).parents[1])

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, *command: str | Path, input: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, cwd=self.folder, env=self.env, input=input, capture_output=True, encoding="utf-8", timeout=300
        )

    def batch(self, target: str, inputs: Iterable[Any]) -> list[Any]:
        """The result of each input. Commands that overlap share one local system."""
        lines = [json.dumps(each) + "\n" for each in inputs]
        done = self.run(self.program, "batch", target, "-", input="".join(lines))
        results = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
        assert len(results) == len(lines), done.stderr
        return results


@pytest.fixture
def project(tmp_path: Path) -> Project:
    return Project(tmp_path)
