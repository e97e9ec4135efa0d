"""Builds deploy/Dockerfile and the project's own on stand-ins for the official images."""

import shutil
from pathlib import Path

from support import BUILT, SOURCE, docker, run, say

STAND_INS = Path(__file__).resolve().parent / "stand-ins"
PROGRAMS = ["muster", "muster-leader", "muster-agent", "muster-researcher", "muster-writer", "muster-reviewer"]


def fill(context):
    packages = Path(run(STAND_INS / "unpack", timeout=600).stdout.strip())
    shutil.copytree(STAND_INS, context)
    shutil.copytree(packages / "base", context / "base", symlinks=True)
    shutil.copy(run(SOURCE / "tools/nats-server", "newest", timeout=600).stdout.strip(), context)


def add_programs(context):
    (context / "prebuilt/bin").mkdir(parents=True)
    sources = set()
    for program in PROGRAMS:
        run("strip", "-o", context / "prebuilt/bin" / program, BUILT / program)
        listed = (BUILT / f"{program}.d").read_text().partition(": ")[2].replace("\\ ", "\0").split()
        sources |= {Path(path.replace("\0", " ")).resolve().relative_to(SOURCE) for path in listed}
    (context / "prebuilt/sources").write_text("".join(f"{path}\n" for path in sorted(sources)))


def build(project):
    """Tags `base`, `nats`, `jaeger`, `rust`, `muster` and `project` in a repository that has the project's id."""

    def image(tag, *options, **bases):
        arguments = [f"--build-arg={name}={project.id}:{base}" for name, base in bases.items()]
        docker("build", "--force-rm", "--network=none", f"--tag={project.id}:{tag}", *arguments, *options)

    project.cleanup.callback(docker, "image", "prune", "--all", "--force", f"--filter=label=muster-test={project.id}")
    context = project.scratch / "stand-ins"
    stand_in = [f"--build-arg=TEST={project.id}", context]
    fill(context)
    for stage in ["base", "nats", "jaeger"]:
        image(stage, f"--target={stage}", *stand_in)
    # Only now, since every build is sent the whole context.
    add_programs(context)
    image("rust", "--target=rust", *stand_in)
    image("muster", f"--file={SOURCE}/deploy/Dockerfile", SOURCE, RUST_IMAGE="rust", BASE_IMAGE="base")
    image("project", project.root, MUSTER_IMAGE="muster")

    inside = docker("run", "--rm", "--network=none", project.image, "sh", "-c", "id -u; busybox find /app").split()
    assert inside[0] == "10001" and "/app/muster.toml" in inside, inside
    assert not [path for path in inside if path.endswith((".key", ".env", ".muster"))], inside
    say("the images are built; the project's runs as 10001 and holds no key")
