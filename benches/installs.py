"""Finds or installs the outside programs, when a section first needs them. One that is missing costs only its rows."""

import functools
import shutil
import sys
from pathlib import Path

from rig import Failed, output

HERE = Path(__file__).resolve().parent
INSTALLED = HERE.parent / "target/bench"
BROKERS = ("2.9", "2.10", "newest")


def version_of(program: str) -> str:
    return output([program, "--version"]).strip()


@functools.cache
def nats_server(broker: str, programs: Path) -> str:
    """`broker` is one of `BROKERS`, or a path. 2.9 is the one that `muster` unpacks on Debian 12."""
    if broker not in BROKERS:
        if not Path(broker).is_file():
            raise Failed(f"there is no broker {broker}; give one of {', '.join(BROKERS)}, or the path of a nats-server")
        return str(Path(broker).resolve())
    if broker != "2.9":
        return output([str(HERE.parent / "tools/nats-server"), broker]).strip()
    server = output([str(programs / "muster"), "nats-server"]).strip()
    if "v2.9." not in version_of(server):
        raise Failed(f"`muster nats-server` finds {version_of(server)}; put a nats-server 2.9 on the PATH")
    return server


def program(name: str, package: str) -> str:
    """The program from the PATH, or else from this package of conda-forge."""
    prefix = INSTALLED / package
    path = shutil.which(name) or str(prefix / "bin" / name)
    if not Path(path).exists():
        if not shutil.which("micromamba"):
            raise Failed(f"install {name}, or micromamba to fetch it")
        output(["micromamba", "create", "--yes", "--prefix", str(prefix), "--channel", "conda-forge", package])
    print(f"using {version_of(path)}", flush=True)
    return path


def python_for(peer: str) -> str:
    """The interpreter of a virtual environment that has only this peer's requirements."""
    requirements, folder = HERE / f"requirements/{peer}.txt", INSTALLED / f"{peer}-venv"
    python, installed = str(folder / "bin/python"), folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        output([sys.executable, "-m", "venv", "--clear", str(folder)])
        output([python, "-m", "pip", "install", "--quiet", "--requirement", str(requirements)])
        shutil.copy(requirements, installed)
    print(f"using {', '.join(requirements.read_text().split())}", flush=True)
    return python
