"""The project that `muster init --template support` makes."""

import subprocess
import sys
from pathlib import Path

from conftest import Project

ROOT = Path(__file__).parents[3]


def test_it_has_the_examples_files_and_passes_its_check_and_its_own_tests(project: Project) -> None:
    made = project.run(project.program, "init", "--template", "support")
    assert made.returncode == 0, made.stderr
    for step in ("muster run orders --session ada", "cp .env.example .env", "muster dev", "uvicorn app:app"):
        assert step in made.stdout
    example = ROOT / "examples/support"
    for file in subprocess.check_output(["git", "ls-files"], cwd=example, text=True).split():
        # The manifest's first line has the folder's name.
        lines = slice(1 if file == "muster.toml" else 0, None)
        assert (project.folder / file).read_text().splitlines()[lines] == (
            (example / file).read_text().splitlines()[lines]
        ), file
    assert not (project.folder / "muster").exists()

    checked = project.run(project.program, "check")
    assert (checked.returncode, checked.stderr) == (0, ""), checked.stdout

    project.env["MUSTER_BIN"] = str(project.program.parent)
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    tested = project.run(sys.executable, "-m", "pytest", "--quiet")
    assert tested.returncode == 0, tested.stdout + tested.stderr
    assert not (project.folder / "shop.db").exists()


def test_it_keeps_a_gitignore_and_warns_of_the_key(project: Project) -> None:
    project.write(".gitignore", "mine\n")
    made = project.run(project.program, "init", "--template", "support")
    assert made.returncode == 0 and "lists .env" in made.stderr
    assert (project.folder / ".gitignore").read_text() == "mine\n"
