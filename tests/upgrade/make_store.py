"""Has a release write the store that tests/it/upgrade/store.rs opens.

    make target/release-26de4f1/ready
    python3 -m tests.upgrade.make_store target/release-26de4f1 tests/it/upgrade/26de4f1.tar.gz

The archive holds the project without its private keys, the broker's files, the agents' `ran.log`, and in
`printed.json` what the release's commands printed once every replica had stopped.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from tests.chaos.nats import Nats
from tests.chaos.wait import until

from .project import Project, Release, expect, find_nats_server

OLDEST_BROKER = "nats-server: v2.9.10"
PRIVATE_KEY = re.compile(rb"S[A-Z][A-Z2-7]{56}")
PACKED = ["muster.toml", "identities.toml", "contracts", "broker/jetstream", "ran.log", "printed.json"]

# Every span that is stored with the data is a century, so the store means the same whenever it is opened.
MANIFEST = """name = "upgrade"
limits = { retention = "36500d", lease = "2s", heartbeat = "250ms", dead_after = "2s", drain = "1s" }

[agents]
echo = { binary = "test-agent" }
publisher = { binary = "test-agent", accepts = "article@1" }
absent = { binary = "test-agent" }
slow = { binary = "test-agent", timeout = "36500d" }
adam = { binary = "test-talker", talks_to = ["eve"] }
eve = { binary = "test-talker" }
# Makes the changes that are its input, and answers with its context, which has the state before them.
state = { exec = ["sh", "-c", 'cat > "$MUSTER_STATE_FILE"; cat "$MUSTER_CONTEXT_FILE"'] }

[workflows.double]
steps = [
    { id = "first", agent = "echo" },
    { id = "second", agent = "echo", input = { n = "{{ steps.first.output.n * 2 }}" } },
]

[workflows.signed]
deadline = "36500d"
steps = [{ id = "draft", agent = "echo", approve = "after" }, { id = "send", agent = "echo" }]

[workflows]
news.steps = [{ id = "write", agent = "echo" }, { id = "publish", agent = "publisher" }]
relay.steps = [{ id = "first", agent = "echo" }, { id = "second", agent = "absent" }]
doubles.steps = [{ id = "all", agent = "double", for_each = "input" }]
many.steps = [{ id = "all", agent = "signed", for_each = "input" }]
top.steps = [{ id = "go", agent = "many" }]
items.steps = [{ id = "send", agent = "echo", for_each = "input", approve = "before" }]
turn.output = "{{ session_state }}"
turn.steps = [{ id = "set", agent = "state" }, { id = "confirm", agent = "echo", input = {}, approve = "before" }]
"""
ARTICLE = {
    "type": "object",
    "required": ["title", "body"],
    "properties": {"title": {"type": "string"}, "body": {"type": "string"}},
}
# Two chunks that differ, and next to nothing once compressed.
LARGE = {"text": "".join(letter * 100_000 for letter in "abcdef")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the release's programs, with its test agents in examples/")
    parser.add_argument("archive", type=Path, help="the file to write")
    args = parser.parse_args()
    release = Release("old", args.programs.resolve(), args.programs.resolve() / "sdk/python")
    server = find_nats_server(release)
    version = subprocess.check_output([server, "-v"], text=True).strip()
    expect("the broker, which NATS_SERVER_BIN chooses,", version, OLDEST_BROKER)

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Project(Path(folder) / "project", MANIFEST, server)) as project,
    ):
        contract = project.folder / "contracts/article/1.0.0.json"
        contract.parent.mkdir(parents=True)
        contract.write_text(json.dumps(ARTICLE))
        project.open(release)
        _fill(project, release)
        (project.folder / "printed.json").write_text(json.dumps(_printed(project, release), indent=1))
        # The broker would drop the heartbeats within ten minutes.
        with contextlib.closing(Nats(project.broker.ports["client"])) as nats:
            nats.api("STREAM.PURGE.muster_upgrade_presence")
        project.stop_broker()
        _pack(project.folder, args.archive)


def _fill(project: Project, release: Release) -> None:
    leader = project.start(release, "leader", "muster-leader")
    agents = [project.start(release, name, "examples/test-agent") for name in ("echo", "publisher", "slow")]
    agents += [project.start(release, name, "examples/test-talker") for name in ("adam", "eve")]
    agents.append(project.start(release, "state", "muster-agent", "state"))
    _finish_runs(project, release)
    _park_runs(project, release)
    _make_memories(project, release)

    project.run(release, "relay", "task-queued", {"n": 5}, "--detach")
    until(
        "the task for `absent` is queued",
        lambda: project.muster(release, "runs", "show", "task-queued")["steps"][1]["stalled"],
    )
    project.run(release, "slow", "checkpoint", {"once": "pid", "wait_for": "go"}, "--detach")
    until("the checkpoint is stored", lambda: any(line["event"].startswith("kept") for line in project.ran()))

    for replica in [leader, *agents]:
        replica.stop()
    project.run(release, "double", "run-queued", {"n": 6}, "--detach")
    project.muster(release, "runs", "approve", "answer-queued", "--by", "ada")


def _finish_runs(project: Project, release: Release) -> None:
    project.run(release, "double", "complete", {"n": 1, "text": "Zoë 🐝", "confidence": 0.75})
    project.run(release, "double", "retried", {"n": 2, "fail_until": 2})
    project.run(release, "double", "failed", {"fail": True}, code=1)
    project.run(release, "doubles", "nested", [{"n": 3}, {"n": 4}])
    project.run(release, "echo", "large", LARGE)
    project.run(release, "signed", "cancelled", {}, code=3)
    project.muster(release, "runs", "cancel", "cancelled")
    project.muster(release, "runs", "watch", "cancelled", code=1)
    turns: list[Any] = [{"name": "Zoë", "turns": 1, "gone": True}, {"turns": 2, "gone": None, "long": "x" * 20_000}, {}]
    for number, changes in enumerate(turns, 1):
        project.run(release, "state", f"turn-{number}", {"session_state": changes}, "--session", "chat")


def _park_runs(project: Project, release: Release) -> None:
    project.run(release, "signed", "approval", {"n": 7}, code=3)
    project.run(release, "signed", "answer-queued", {"n": 8}, code=3)
    project.run(release, "signed", "large-parked", LARGE, code=3)
    project.run(release, "news", "escalation", {"title": "Bees"}, code=3)
    project.run(release, "items", "items", ["a", "b"], code=3)
    project.run(release, "turn", "turn-parked", {"session_state": {"turns": 3}}, "--session", "chat", code=3)
    project.run(release, "top", "children", [{"n": 0}, {"n": 1}, {"n": 2}], code=3)

    def waits() -> list[Any]:
        return list(project.muster(release, "runs", "show", "children")["waiting"])

    # The child in the middle ends, between two that stay parked.
    until("every child is parked", lambda: len(waits()) == 3)
    [middle] = [wait for wait in waits() if wait["payload"] == {"n": 1}]
    project.muster(release, "runs", "approve", middle["id"], "--by", "ada")
    project.muster(release, "runs", "watch", middle["run_id"])
    until("the parent has seen it end", lambda: len(waits()) == 2)


def _make_memories(project: Project, release: Release) -> None:
    say = [{"to": "eve", "content": content} for content in ("water", "gold", "rain")]
    later = {"to": "eve", "content": "later", "after_ticks": 1}
    project.muster(release, "tick")
    water, gold, *_ = project.run(release, "adam", "told", {"say": [*say, later]})["output"]["said"]
    until("eve remembers", lambda: len(project.muster(release, "memory", "eve")["memories"]) == len(say))
    project.run(release, "eve", "marked", {"verify": water["id"], "refute": gold["id"]})


def _printed(project: Project, release: Release) -> dict[str, Any]:
    """By command line."""
    commands = ["runs list --limit 100", "escalations list", "memory eve", "messages"]
    runs = {run["run_id"] for run in project.muster(release, *commands[0].split())["runs"]}
    runs |= {line["run"] for line in project.ran() if "run" in line}
    commands += [f"runs show {run}" for run in sorted(runs)]
    return {command: project.muster(release, *command.split()) for command in commands}


def _pack(folder: Path, archive: Path) -> None:
    def checked(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        if entry.isfile():
            has_key = bool(PRIVATE_KEY.search((folder / entry.name).read_bytes()))
            expect(f"whether {entry.name} holds a private key", has_key, False)
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        return entry

    with tarfile.open(archive, "w:gz") as packed:
        for name in PACKED:
            packed.add(folder / name, name, filter=checked)


if __name__ == "__main__":
    main()
