"""A container that has Python and a shell, and nothing else: no Rust, no broker, no apt, no root and no network."""

import platform
import subprocess
from pathlib import Path

from muster_wheel.debian import Suite, find_mirror

SOURCE = Path(__file__).resolve().parents[2]
# No image can be pulled in a test, so these and their dependencies stand in for the official image of Python.
PACKAGES = ["base-files", "bash", "coreutils", "dash", "grep", "sed", "python3", "python3-venv"]
# It does what the packages' own scripts would have done.
DOCKERFILE = """
FROM scratch
COPY root/ /
RUN chmod 1777 /tmp && rm -r /usr/share/doc /usr/share/locale \\
 && cat /usr/share/ca-certificates/mozilla/*.crt >/etc/ssl/certs/ca-certificates.crt \\
 && printf 'root:x:0:0::/root:/bin/sh\\nuser:x:1000:1000::/home/user:/bin/bash\\n' >/etc/passwd \\
 && printf 'root:x:0:\\nuser:x:1000:\\n' >/etc/group && install -d -o 1000 -g 1000 /home/user \\
 && python3 -m compileall -q /usr/lib/python3.*
"""


def run(*command, timeout=900, **options):
    """Returns the standard output. A failure shows both outputs."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def build_image(tag, work):
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    suite = Suite(find_mirror(), release, work / "apt")
    run("apt-get", *suite.options, "install", "--yes", "--download-only", "--no-install-recommends", *PACKAGES)
    context = work / "context"
    context.mkdir()
    for package in (suite.work / "cache/archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, context / "root")
    (context / "Dockerfile").write_text(DOCKERFILE)
    run("docker", "build", "--force-rm", "--network=none", "--tag", tag, context)


class Container:
    """Runs scripts as an ordinary user. `mounts` has the folders that it may read, by their paths inside."""

    def __init__(self, image, mounts):
        options = [f"--volume={outside}:{inside}:ro" for inside, outside in mounts.items()]
        options += ["--detach", "--rm", "--network=none", "--user=user", "--workdir=/home/user"]
        # bash collects the orphans, and `sleep` ends a container that a killed test has left.
        self.id = run("docker", "run", *options, image, "bash", "-c", "sleep 3600 & wait").strip()

    def bash(self, script):
        return run("docker", "exec", self.id, "bash", "-euo", "pipefail", "-c", script)

    def remove(self):
        run("docker", "rm", "--force", self.id)
