"""pip's installs from the source: the SDK alone, and everything from a git URL."""

import os
import shutil
import sys

from container import SOURCE, run


def test_the_sdk_alone_needs_no_rust(container):
    said = container.bash("""
        python3 -m venv sdk
        sdk/bin/pip install --quiet --no-index --find-links /wheelhouse '/source/sdk/python[client]'
        sdk/bin/python -c 'import httpx, muster; print(muster.__file__)'
        test ! -e sdk/bin/muster
    """)
    assert said.startswith("/home/user/sdk/lib/")


def test_a_git_url(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    run("git", "init", cwd=repository)
    run("git", "add", "--all", cwd=repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "--message", "The checkout", cwd=repository)
    # Cargo goes by the files' times. These are the files that `make wheel` has compiled, so pip's clone is dated back.
    hook = tmp_path / "template/hooks/post-checkout"
    hook.parent.mkdir(parents=True)
    hook.write_text("#!/bin/sh\ngit ls-files -z | xargs -0 touch -t 200001010000\n")
    hook.chmod(0o755)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_", "MUSTER_", "PYTHONPATH"))}
    env["GIT_TEMPLATE_DIR"] = str(tmp_path / "template")
    env["CARGO_TARGET_DIR"] = str(SOURCE / os.environ.get("CARGO_TARGET_DIR", "target"))
    env["MATURIN_PEP517_ARGS"] = f"--profile {os.environ.get('PROFILE', 'release')} --compression-level 1"

    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", f"git+{repository.as_uri()}", env=env)
    assert (venv / "libexec/muster/nats-server").is_file()
    assert run(venv / "bin/python", "-c", "import muster; print(muster.__file__)", env=env).startswith(str(venv))
    assert "Review: APPROVED" in run(venv / "bin/muster", "demo", env=env)
