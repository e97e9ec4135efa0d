"""The wheel in a fresh virtual environment, whose path has a space."""

import json
import shutil

import pytest
from container import run

VENV = "/home/user/my env"
MUSTER = f"'{VENV}/bin/muster'"
# A project with no copy of the SDK, so that its worker can only run in an environment that has it.
PROJECT = """
mkdir {name} && cd {name}
cat >muster.toml <<'END'
name = "where"
venv = ".venv"
agents.worker.worker = ["python3", "agent.py"]
agents.command.exec = ["python3", "-c", "import json, sys; print(json.dumps(sys.prefix))"]
END
cat >agent.py <<'END'
import sys
import muster

@muster.agent
def where(task: muster.Task[str]) -> str:
    return sys.prefix

where.serve()
END
"""


@pytest.fixture(scope="module", autouse=True)
def installed(container):
    container.bash(f"python3 -m venv '{VENV}' && '{VENV}/bin/pip' install --no-index /dist/*.whl")


def test_the_container_has_only_python(container):
    assert container.bash("id -u; ls /sys/class/net; type -P cargo cc nats-server apt-get muster || :") == "1000\nlo\n"


@pytest.mark.parametrize("muster", [MUSTER, f". '{VENV}/bin/activate' && muster"], ids=["by path", "activated"])
def test_the_demo(container, muster):
    assert "Review: APPROVED" in container.bash(f"{muster} demo")


def test_the_demo_through_links_as_pipx_makes_them(container):
    script = f"mkdir links && ln -s '{VENV}'/bin/muster* links && links/muster demo"
    assert "Review: APPROVED" in container.bash(script)


@pytest.mark.parametrize(
    ("agent", "title"), [("researcher", "Question"), ("writer", "Assignment"), ("reviewer", "Draft")]
)
def test_each_brief_agent_is_a_program(container, agent, title):
    assert json.loads(container.bash(f"'{VENV}/bin/muster-{agent}' --contract accepts"))["title"] == title


def test_which_python_a_command_gets(container):
    def prefix(agent, before=":"):
        return json.loads(container.bash(f"cd which; {before}; {MUSTER} run {agent} hello --json"))["output"]

    container.bash(PROJECT.format(name="which") + "python3 -m venv --without-pip ../other")
    assert prefix("worker") == prefix("command") == VENV
    activate = ". ../other/bin/activate"
    assert prefix("command", activate) == "/home/user/other"
    container.bash("python3 -m venv --without-pip which/.venv")
    assert prefix("command") == prefix("command", activate) == "/home/user/which/.venv"

    said = container.bash(f"cd which; ln -sf /gone .venv/bin/python; ! {MUSTER} run command hello 2>&1")
    assert "the virtual environment .venv is broken" in said and "python3 -m venv .venv" in said


def test_the_newer_server_is_used(container):
    def chosen(version, variables=""):
        script = f"""
            mkdir -p servers; printf '#!/bin/sh\\necho nats-server: v{version}' >servers/nats-server; chmod +x servers/*
            PATH=$PWD/servers:$PATH {variables} {MUSTER} nats-server
        """
        return container.bash(script).strip()

    assert chosen("2.9.10") == f"{VENV}/libexec/muster/nats-server"
    assert chosen("2.999.0") == "/home/user/servers/nats-server"
    assert chosen("2.9.10", "NATS_SERVER_BIN=servers/nats-server") == "/home/user/servers/nats-server"


def test_a_server_that_would_damage_the_store_is_refused(container):
    said = container.bash(f"""{PROJECT.format(name="stored")}
        {MUSTER} run command hello --id kept
        printf '#!/bin/sh\\necho nats-server: v2.9.10' >old; chmod +x old
        ! NATS_SERVER_BIN=./old {MUSTER} runs list 2>&1
    """)
    assert "is version 2.9.10, and would damage" in said
    assert "kept" in container.bash(f"cd stored; {MUSTER} runs list")


def test_a_project_becomes_an_image_without_the_source(container, image, wheel, wheelhouse, tmp_path):
    script = f"python3 -m venv --without-pip .venv; {MUSTER} keys init; {MUSTER} deploy compose"
    assert "cp PATH/TO/muster_agents-*.whl" in container.bash(PROJECT.format(name="deployed") + script)
    project = tmp_path / "deployed"
    run("docker", "cp", f"{container.id}:/home/user/deployed", project)
    (project / "wheels").mkdir()
    for file in [wheel, *wheelhouse.glob("idna-*.whl")]:
        shutil.copy(file, project / "wheels")
    (project / "requirements.txt").write_text("--no-index\nidna\n")

    tag = image.replace(":python", ":project")
    run("docker", "build", "--force-rm", "--network=none", f"--build-arg=PYTHON_IMAGE={image}", "--tag", tag, project)
    try:
        script = """
            id -u; test ! -e .venv -a ! -e .muster; type -P muster-probe; python3 -c 'import idna'
            muster run worker hello --quiet
        """
        said = run("docker", "run", "--rm", "--network=none", tag, "bash", "-ec", script)
        assert said.split() == ["10001", "/opt/venv/bin/muster-probe", "/opt/venv"]
    finally:
        run("docker", "rmi", tag)
