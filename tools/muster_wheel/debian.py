"""Packages from Debian's archive. apt checks the signatures, needs no root, and leaves the system's state as it is."""

import re
import subprocess
from pathlib import Path

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Unavailable(Exception):
    pass


def find_mirror() -> str:
    sources = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next((source for source in sources if source.rstrip("/").endswith("/debian")), None)
    if mirror is None:
        raise Unavailable("apt has no Debian mirror on this machine")
    return mirror


class Suite:
    """One suite of Debian's archive, with apt's files for it in the folder `work`."""

    def __init__(self, mirror: str, name: str, work: Path) -> None:
        self.name = name
        self.work = work
        (work / "lists/partial").mkdir(parents=True)
        (work / "cache/archives/partial").mkdir(parents=True)
        (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {name} main\n")
        self.options = [
            f"-oDir::Etc::sourcelist={work}/sources.list",
            "-oDir::Etc::sourceparts=/dev/null",
            f"-oDir::State::lists={work}/lists",
            "-oDir::State::status=/dev/null",
            f"-oDir::Cache={work}/cache",
            "-oAcquire::Retries=3",
            "-oAcquire::Languages=none",
        ]
        run("apt-get", *self.options, "--error-on=any", "update")
        paragraphs = run("apt-cache", *self.options, "dumpavail").strip().split("\n\n")
        fields = re.compile(r"^(Package|Source|Version|Size|Built-Using): (.*)", re.MULTILINE)
        self.packages: dict[str, dict[str, str]] = {
            package["Package"]: package for text in paragraphs if (package := dict(fields.findall(text)))
        }

    def unpack(self, package: str) -> Path:
        folder = self.work / package
        folder.mkdir()
        run("apt-get", *self.options, "download", package, cwd=folder)
        run("dpkg-deb", "--extract", next(folder.glob("*.deb")), folder)
        return folder

    def copyright_of(self, source: str) -> bytes:
        """Returns the copyright file of a source package, from the smallest package that is built from it."""
        built = [it for name, it in self.packages.items() if it.get("Source", name).split()[0] == source]
        for package in sorted(built, key=lambda package: int(package["Size"])):
            for file in self.unpack(package["Package"]).glob("usr/share/doc/*/copyright"):
                return file.read_bytes()
        raise Unavailable(f"no package has the copyright file of {source}")


def run(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"cannot run {command[0]}: {error}") from error
    if done.returncode != 0:
        raise Unavailable(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
