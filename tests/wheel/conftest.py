"""The wheel that `make wheel` has built, and a container to install it in."""

import shutil
import sys
import uuid

import pytest
from container import SOURCE, Container, build_image, run


@pytest.fixture(scope="session")
def wheel():
    [built] = (SOURCE / "dist").glob("muster_agents-*.whl")
    return built


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    tag = f"muster-test-{uuid.uuid4().hex[:10]}:python"
    build_image(tag, tmp_path_factory.mktemp("image"))
    yield tag
    run("docker", "rmi", tag)


@pytest.fixture(scope="session")
def wheelhouse(wheel, image, tmp_path_factory):
    """What pip would download: the packages of the tutorial, and the one that builds the SDK."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    version = run("docker", "run", "--rm", "--network=none", image, "python3", "--version").split()[1]
    options = ["--dest", folder, "--python-version", version, "--only-binary=:all:"]
    run(sys.executable, "-m", "pip", "download", *options, f"{wheel}[support]", "hatchling")
    (folder / wheel.name).unlink()
    run("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of the checkout as it is now, without what git ignores."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=SOURCE).split("\0"):
        if (SOURCE / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SOURCE / name, folder / name)
    run("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture(scope="module")
def container(image, wheel, wheelhouse, source):
    started = Container(image, {f"/dist/{wheel.name}": wheel, "/wheelhouse": wheelhouse, "/source": source})
    yield started
    started.remove()
