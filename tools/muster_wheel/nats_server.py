"""Gets the nats-server for the wheel, with its licence and a note of where it comes from."""

import hashlib
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .debian import Suite, Unavailable, find_mirror, run

VARIABLE = "WHEEL_NATS_SERVER"
REMEDY = f"unpack a release of nats-server, and set {VARIABLE} to the program in it, which has its LICENSE beside it"
OLDEST = (2, 10)
# Debian's testing has a current server. Its stable release serves when that one does not run on this machine.
SUITES = ["forky", "trixie"]


@dataclass
class Server:
    program: bytes
    notices: dict[str, bytes]


def supplied(program: Path) -> Server:
    """Takes the builder's own server."""
    licence = program.with_name("LICENSE")
    origin = describe(program, f"The wheel's builder supplied it, through {VARIABLE}.")
    if not licence.is_file():
        raise Unavailable(f"there is no {licence}")
    return Server(program.read_bytes(), {"LICENSE": licence.read_bytes(), "ORIGIN": origin})


def from_debian(apache_licence: Path) -> Server:
    """Takes Debian's build."""
    mirror = find_mirror()
    failures = []
    for suite in SUITES:
        with tempfile.TemporaryDirectory() as work:
            try:
                return from_suite(Suite(mirror, suite, Path(work)), apache_licence)
            except Unavailable as error:
                failures.append(f"{suite}: {error}")
    raise Unavailable("; ".join(failures))


def from_suite(suite: Suite, apache_licence: Path) -> Server:
    files = suite.unpack("nats-server")
    package = suite.packages["nats-server"]
    program = files / "usr/sbin/nats-server"
    origin = describe(program, f"It is from the package nats-server {package['Version']} of Debian {suite.name}.")
    notices = {
        "LICENSE": apache_licence.read_bytes(),
        "ORIGIN": origin,
        "copyright": (files / "usr/share/doc/nats-server/copyright").read_bytes(),
    }
    # The libraries that are linked into the program have licences of their own.
    for source in re.findall(r"(\S+) \(=", package.get("Built-Using", "")):
        notices[f"{source}.copyright"] = suite.copyright_of(source)
    return Server(program.read_bytes(), notices)


def describe(program: Path, origin: str) -> bytes:
    """Checks that the program runs and is recent enough, and returns the note of its origin."""
    version = re.match(r"nats-server: v((\d+)\.(\d+)\S*)", run(program.absolute(), "--version"))
    if version is None:
        raise Unavailable(f"{program} is not nats-server")
    if (int(version[2]), int(version[3])) < OLDEST:
        raise Unavailable(f"{program} is version {version[1]}, and the wheel needs {OLDEST[0]}.{OLDEST[1]} or later")
    return (
        f"libexec/muster/nats-server is nats-server {version[1]}, by the NATS Authors, unchanged.\n"
        "Its source is at https://github.com/nats-io/nats-server.\n"
        f"{origin}\n"
        f"Its SHA-256 is {hashlib.sha256(program.read_bytes()).hexdigest()}.\n"
    ).encode()
