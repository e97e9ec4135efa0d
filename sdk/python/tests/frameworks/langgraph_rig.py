"""What the tests of graphs in a `Trial` share."""

import json
import operator
from collections import defaultdict
from typing import Annotated, TypedDict

from langgraph.graph import START, MessagesState, StateGraph

from muster.testing import Trial


class Crash(Exception):
    pass


class Rig(Trial):
    """A trial that crashes in place of its write number `crash_at`.

    Like a host, it ends an attempt with the text and usage of just those checkpoints that the attempt has used.
    """

    def __init__(self, agent, *, crash_at=None, **fields):
        super().__init__(agent, **fields)
        self.crash_at, self.writes = crash_at, 0
        self.lines, self.used = defaultdict(list), {}

    def run(self, input, *, attempt=1):
        self.used = {}
        reply = super().run(input, attempt=attempt)
        lines = [line for name in self.used for line in self.lines[name]]
        self.texts = sorted("".join(line.get("text", "") for line in self.lines[name]).strip() for name in self.used)
        self.texts = [text for text in self.texts if text]
        self.tokens = [line["input_tokens"] for line in lines if line["type"] == "usage"]
        return reply

    def _note(self, line):
        super()._note(line)
        for name in line.get("within", ()):
            self.lines[name].append(line)

    def _perform(self, start, method, params):
        if method == "keep":
            self.writes += 1
            if self.writes == self.crash_at:
                raise Crash
        answer = super()._perform(start, method, params)
        if method in ("checkpoint", "keep") and answer is None:
            self.lines.pop(params["name"], None)
        elif method in ("checkpoint", "keep") and not params["within"]:
            self.used[params["name"]] = None
        return answer

    def output(self, input):
        try:
            return self.run(input).output
        except Crash:
            return self.run(input, attempt=2).output

    def stored_bytes(self):
        return len(json.dumps(self._checkpoints))


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


def single(node, state=MessagesState, **options):
    return StateGraph(state).add_node("node", node, **options).add_edge(START, "node")
