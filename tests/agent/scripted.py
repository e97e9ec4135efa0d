"""A worker that follows the scripts of scripted.rs. It uses no SDK, so that it tests the worker protocol itself."""

import json
import os
import random
import select
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

# Each turn yields the calls that the work waits for, or None while it has something else to do.
Work = Generator[list[int] | None, None, Any]
KINDS = ["call", "sleep", "wait_for", "ask", "first"]


class Failed(Exception):
    def __init__(self, error: dict[str, Any]) -> None:
        self.error = error


def send(kind: str, **keys: Any) -> None:
    print(json.dumps({"type": kind, **keys}), flush=True)


def request(step: dict[str, Any], turn: int) -> dict[str, Any]:
    kind = next(kind for kind in KINDS if kind in step)
    params = {key: step[key] for key in ["target", "undo", "timeout", "question", "show"] if key in step}
    given = step.get("input", {})
    params["input"] = (
        {"n": turn} if given == "$n" else {"random": random.getrandbits(32)} if given == "$random" else given
    )
    params["duration"] = step.get("for")
    params["of"] = [request(inner, turn) for inner in step.get("of", [])]
    return {"method": kind, "params": {"name": step[kind], **params}}


class Job:
    def __init__(self, task: dict[str, Any]) -> None:
        self.task = task
        self.answers: dict[int, dict[str, Any]] = {}
        self.calls = 0
        self.said: list[int] | None = None
        script = {**task["config"], **task["input"]}["script"]
        self.record("start")
        self.work = self.follow(json.loads(Path(script).read_text()) if isinstance(script, str) else script, 0, [])

    def record(self, event: str) -> None:
        task = self.task
        line = {"agent": task["config"]["name"], "event": event, "pid": os.getpid(), "run": task["run_id"]}
        with Path("ran.log").open("a") as log:
            log.write(
                json.dumps({**line, "task": task["task_id"], "attempt": task["attempt"], "at": time.time()}) + "\n"
            )

    def call(self, method: str, params: dict[str, Any]) -> Work:
        self.calls += 1
        number = self.calls
        send("call", id=self.task["id"], call=number, method=method, params=params)
        self.said = None
        while number not in self.answers:
            yield [number] if method in KINDS else None
        answer = self.answers.pop(number)
        if "error" in answer:
            raise Failed(answer["error"])
        return answer["value"]

    def follow(self, script: list[dict[str, Any]], turn: int, within: list[str]) -> Work:
        values = []
        for step in script:
            try:
                values.append((yield from self.take_step(step, turn, within)))
            except Failed as failed:
                if not step.get("catch"):
                    raise
                values.append({"failed": failed.error["code"]})
        return values

    def take_step(self, step: dict[str, Any], turn: int, within: list[str]) -> Work:
        if any(kind in step for kind in KINDS):
            answer = yield from self.call(**request(step, turn))
            if "first" in step:
                return [answer["name"], answer["result"] and answer["result"]["value"]]
            if step.get("number") and not isinstance(answer["value"], int):
                raise Failed({"class": "contract_violation", "operation": step["call"], "message": "no number"})
            return answer and answer["value"]
        if "all" in step:
            return (yield from together([self.follow(script, turn, within) for script in step["all"]]))
        if "repeat" in step:
            rounds = [self.follow(step["do"], turn, within) for turn in range(step["repeat"])]
            if step.get("together"):
                return (yield from together(rounds))
            values = []
            for work in rounds:
                values.append((yield from work))
            return values
        if "once" in step:
            kept = yield from self.call("checkpoint", {"name": step["once"], "begin": True, "within": within})
            if kept is None:
                value = yield from self.follow(step["do"], turn, [*within, step["once"]])
                kept = yield from self.call("keep", {"name": step["once"], "value": value, "within": within})
            return kept["value"]
        if "emit" in step:
            send("emit", id=self.task["id"], text=step["emit"].replace("$n", str(turn)), within=within)
        if "usage" in step:
            send(
                "usage",
                id=self.task["id"],
                input_tokens=step["usage"][0],
                output_tokens=step["usage"][1],
                within=within,
            )
        while "until" in step and not Path(step["until"]).exists():
            yield None
        if "mark" in step:
            self.record(step["mark"])
        if self.task["attempt"] < step.get("fail_until", 0):
            raise Failed({"class": "retryable", "code": "agent_error", "message": "asked to fail for now"})
        if step.get("fail"):
            raise Failed({"class": "permanent", "code": "agent_error", "message": "asked to fail"})
        return None

    def advance(self) -> bool:
        """Returns whether the job goes on."""
        try:
            awaited = next(self.work)
        except StopIteration as stop:
            self.record("end")
            send("result", id=self.task["id"], output=stop.value)
            return False
        except Failed as failed:
            send("failure", id=self.task["id"], **failed.error)
            return False
        if awaited and awaited != self.said:
            send("waiting", id=self.task["id"], calls=awaited)
        self.said = awaited
        return True


def together(branches: list[Work]) -> Work:
    values: dict[int, Any] = {}
    while True:
        waits = []
        for index, branch in enumerate(branches):
            try:
                if index not in values:
                    waits.append(next(branch))
            except StopIteration as stop:
                values[index] = stop.value
        if not waits:
            return [values[index] for index in range(len(branches))]
        yield None if None in waits else [number for wait in waits for number in wait or []]


def handle(line: dict[str, Any], jobs: dict[int, Job]) -> None:
    if line["type"] == "task":
        jobs[line["id"]] = Job(line)
    elif line["type"] == "answer" and line["id"] in jobs:
        jobs[line["id"]].answers[line["call"]] = line
        jobs[line["id"]].said = None
    elif line["type"] == "cancel" and line["id"] in jobs:
        job = jobs.pop(line["id"])
        job.record("suspended" if line.get("suspend") else "cancelled")
        # This is what a `finally` would do, and the host must refuse it.
        send("call", id=line["id"], call=0, method="call", params={"name": "unwinding", "target": "echo", "input": {}})
        send("failure", id=line["id"])


def main() -> None:
    send("ready", protocol=1)
    jobs: dict[int, Job] = {}
    unread = b""
    while True:
        if select.select([0], [], [], 0.01)[0]:
            data = os.read(0, 1 << 20)
            if not data:
                return
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                handle(json.loads(line), jobs)
        jobs = {number: job for number, job in jobs.items() if job.advance()}


main()
