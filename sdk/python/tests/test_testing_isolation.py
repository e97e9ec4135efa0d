"""What `muster.testing.system` keeps apart from a test, how it fails, and what pytest then shows."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import Project
from system import System, eventually

import muster
from muster.testing import REAL, ModelStub, system

GUIDE = Path(__file__).parents[3] / "docs/guides/testing.md"
ECHO = 'name = "echo"\n[agents.echo]\nexec = ["cat"]\n'
PROBE = """
import json, os, pathlib
pathlib.Path("data/notes.txt").write_text("changed")
files = {name: pathlib.Path(name).read_text() for name in ("../shared.txt", "data/link.txt", "many/7")}
print(json.dumps({"files": files, "env": dict(os.environ), "has_env_file": os.path.exists(".env")}))
"""


def run_pytest(project: Project) -> str:
    project.env["MUSTER_BIN"] = os.environ["MUSTER_BIN"]
    done = project.run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
    return done.stdout + done.stderr


def snapshot(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() if file.is_file() else b"" for file in folder.rglob("*")}


def processes_in(folder: Path) -> list[str]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(process / "cwd").startswith(str(folder)):
                found.append((process / "cmdline").read_text())
        except OSError:
            continue
    return found


def test_the_guides_examples_pass(project: Project) -> None:
    blocks = re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text(), re.S)
    for language, file in [
        ("toml", "muster.toml"),
        ("json", "contracts/refund/1.0.0.json"),
        ("python", "test_shop.py"),
    ]:
        project.write(file, "\n\n".join(text for kind, text in blocks if kind == language))
    output = run_pytest(project)
    assert re.search(r"^5 passed in", output, re.M), output


def test_the_project_runs_in_a_copy_without_secrets(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    project = Project(tmp_path / "my project's $folder")
    project.write(
        "muster.toml",
        f"""
        name = "probe"
        agents.probe = {{ exec = [{json.dumps(sys.executable)}, "probe.py"], secrets = ["PAYMENT"] }}
        models.default = {{ provider = "openai", model = "m", api_key_env = "MODEL_SECRET" }}
        schedules.often = {{ target = "probe", every = "1s" }}
        workflows.quiz.steps = [{{ id = "pause", sleep = "1500ms" }}, {{ id = "ask", ask = "Well?" }}]
        notify.command = ["touch", "notified"]
        """,
    )
    files = {"probe.py": PROBE, ".env": "FROM_FILE=1", "data/notes.txt": "mine", "../shared.txt": "shared"}
    for name, text in (files | {f"many/{number}": str(number) for number in range(1001)}).items():
        project.write(name, text)
    (project.folder / "data/link.txt").symlink_to("../../shared.txt")
    hidden = [
        "NATS_URL",
        "MUSTER_TOKEN",
        "MUSTER_MODEL",
        "MUSTER_KEY_FILE",
        "OPENAI_API_KEY",
        "PAYMENT",
        "MODEL_SECRET",
    ]
    for name in [*hidden, "PLAIN"]:
        monkeypatch.setenv(name, "inherited")
    before, model = snapshot(tmp_path), ModelStub()

    with system(project.folder / "data", env={"GIVEN_API_KEY": "given", "MODEL_URL": model}) as probe:
        copy, seen = probe.folder, probe.run("probe", None)
        assert (copy / "data/notes.txt").read_text() == "changed"
        assert (copy / "many").is_symlink()
        assert seen["env"]["MODEL_URL"] == model.url
        # The sleep outlasts the schedule's interval.
        run = probe.client.start("quiz", None)
        probe.client.answer(probe.until_waiting(run), "Yes.")
        probe.until_done(run)
        assert len(list(probe.client.list())) == 2
        assert not (copy / "notified").exists()
        assert processes_in(copy)

    assert seen["files"] == {"../shared.txt": "shared", "data/link.txt": "shared", "many/7": "7"}
    assert not seen["has_env_file"] and not {*hidden, "FROM_FILE"} & seen["env"].keys()
    assert (seen["env"]["PLAIN"], seen["env"]["GIVEN_API_KEY"]) == ("inherited", "given")
    assert snapshot(tmp_path) == before
    assert not copy.exists() and not processes_in(copy)


def test_a_real_model_is_called_only_on_request(project: Project, monkeypatch: pytest.MonkeyPatch) -> None:
    table = 'provider = "openai"\nmodel = "large"\nbase_url = "${URL}"\napi_key_env = "MY_API_KEY"'
    project.write("muster.toml", f'name = "a"\n[agents.chat]\nmodel = "default"\n[models.default]\n{table}')
    monkeypatch.setenv("MY_API_KEY", "secret")
    with (
        ModelStub(["Hi."]) as server,
        system(project.folder, models={"default": REAL}, env={"URL": server.url}) as chat,
    ):
        assert chat.run("chat", "Hello") == "Hi."
    assert server.requests[0].body["model"] == "large"


def test_two_systems_run_beside_muster_dev(tmp_path: Path) -> None:
    dev = System(tmp_path)
    dev.write("muster.toml", ECHO)
    try:
        dev.start_dev()
        with system(tmp_path, {"echo": "first"}) as first, system(tmp_path, {"echo": "second"}) as second:
            assert [each.run("echo", 0, id="same") for each in (first, second)] == ["first", "second"]
            assert dev.http("/runs")["runs"] == []
        assert dev.submit("echo", "real").output() == "real"
    finally:
        dev.close()


def test_nothing_is_left_when_the_test_is_killed(project: Project) -> None:
    project.write("muster.toml", ECHO + '[agents.other]\nexec = ["cat"]')
    script = (
        "from muster.testing import system\nwith system('.', {'echo': 1}) as s: print(s.folder, flush=True); input()"
    )
    env = project.env | {"MUSTER_BIN": os.environ["MUSTER_BIN"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=project.folder, env=env, start_new_session=True, **pipes
    ) as test:
        copy = Path(test.stdout.readline().strip())
        assert any("nats-server" in each for each in processes_in(copy))
        os.killpg(test.pid, signal.SIGKILL)
    eventually(lambda: not processes_in(copy) and not copy.exists(), lambda: processes_in(copy))


@pytest.mark.parametrize(
    ("table", "arguments", "error", "message"),
    [
        ("", {"stubs": {"ehco": 1}}, ValueError, "no agent `ehco`; its agents: echo"),
        ("", {"models": {"default": []}}, ValueError, "no model `default`; its models: none"),
        ("timout = 1", {"stubs": {"echo": 1}}, RuntimeError, r"muster.toml:4"),
        ('env = { A = "${UNSET_VARIABLE}" }', {}, RuntimeError, "`echo` cannot start.*UNSET_VARIABLE.*`env=`"),
        ('[agents.a]\nbinary = "no-such-program"', {}, RuntimeError, "`a` cannot start.*no-such-program"),
        ('[agents.a]\nworker = ["python3", "broken.py"]', {}, RuntimeError, "`a` cannot start.*SyntaxError"),
        ("", {"env": {"NATS_SERVER_BIN": "no-such-broker"}}, RuntimeError, "has exited.*no-such-broker"),
        ("", {"env": {"NATS_URL": "nats://127.0.0.1:25998"}}, ValueError, "remove NATS_URL"),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_nothing(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, table: str, arguments: dict, error: type, message: str
) -> None:
    project, temporary = Project(tmp_path / "project"), tmp_path / "temporary"
    project.write("muster.toml", ECHO + table)
    project.write("broken.py", "def (")
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with pytest.raises(error, match=f"(?s){message}"), system(project.folder, **arguments):
        pass
    assert not list(temporary.iterdir()) and not processes_in(temporary)


def test_a_missing_program_says_what_to_install(project: Project, monkeypatch: pytest.MonkeyPatch) -> None:
    from muster._system_process import find_program

    monkeypatch.setenv("MUSTER_BIN", str(project.folder))
    with pytest.raises(FileNotFoundError, match="MUSTER_BIN is"):
        find_program()
    monkeypatch.delenv("MUSTER_BIN")
    monkeypatch.setenv("PATH", str(project.folder / "path"))
    monkeypatch.setattr(sys, "executable", str(project.folder / "venv/python"))
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(project.folder))
    with pytest.raises(FileNotFoundError, match="install the wheel of `muster-agents`"):
        find_program()
    for folder in (project.folder / "path", project.folder / "venv"):
        folder.mkdir()
        (folder / "muster").symlink_to(project.program)
        assert find_program() == folder / "muster"


SHARED = """
import pytest
from muster.testing import system

shop = system(stubs={"echo": "first"}).fixture(scope="module")
fresh = system().fixture()
urls, runs = [], []

def test_fails_with_its_log(shop):
    urls.append(shop.url)
    shop.stubs["echo"].set("second")
    shop.run("loud", "the words of a failed test")
    runs.append(shop.client.start("nap", None))
    shop.until_sleeping(runs[0])
    shop.skip_sleeps, shop.timeout = False, 0
    assert shop.run("echo", 1) == "third"

def test_starts_afresh_on_the_same_system(shop):
    assert [shop.url, shop.timeout, shop.stubs["echo"].calls] == [urls[0], 60, []]
    assert shop.run("echo", 1) == "first"
    assert runs[0].report().status == "cancelled"
    shop.run("loud", "the words of a passed test")

def test_never_looks_at_a_stub_that_failed(shop):
    shop.stubs["echo"].set(lambda _: pytest.fail("the stub did not like it"))
    with pytest.raises(Exception):
        shop.client.start("echo", 1).result()

@pytest.mark.parametrize("turn", [1, 2])
def test_has_its_own(fresh, turn):
    assert fresh.run("echo", turn, id="same") == turn
"""
LOUD = """
import muster, sys
muster.agent(lambda task: print(task.input, file=sys.stderr)).serve()
"""


def test_pytest_shows_the_log_and_resets_a_shared_system(project: Project) -> None:
    tables = '[agents.loud]\nworker = ["python3", "loud.py"]\n[workflows.nap]\nsteps = [{ id = "z", sleep = "1d" }]'
    project.write("muster.toml", ECHO + tables)
    project.write("loud.py", LOUD)
    project.write("test_shared.py", SHARED)
    output = run_pytest(project)
    assert "1 failed, 4 passed, 1 error in" in output, output
    assert re.search(r"(?s)Captured muster log.*loud +\| [^\n]*the words of a failed test", output), output
    assert "Failed: the stub did not like it" in output
    assert not re.search(r"\| [^\n]*the words of a passed test", output), output


def test_a_with_block_that_fails_shows_the_log(project: Project, capsys: pytest.CaptureFixture[str]) -> None:
    project.write("muster.toml", ECHO)
    with pytest.raises(ZeroDivisionError), system(project.folder):
        raise ZeroDivisionError
    assert re.search(r"^leader +\|", capsys.readouterr().err, re.M)


def test_a_trial_needs_none_of_these_files_and_a_model_stub_needs_no_package(project: Project) -> None:
    del project.env["PYTHONPATH"]
    shutil.copytree(Path(muster.__file__).parent, project.folder / "muster")
    done = project.run(sys.executable, "-S", "-c", "from muster.testing import ModelStub")
    assert done.returncode == 0, done.stderr
    for file in [*project.folder.glob("muster/_system*.py"), *project.folder.glob("muster/_stub*.py")]:
        file.unlink()
    done = project.run(sys.executable, "-S", "-c", "from muster.testing import *; Trial")
    assert done.returncode == 0, done.stderr
