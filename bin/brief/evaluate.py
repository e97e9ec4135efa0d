#!/usr/bin/env python3
"""Scores the brief pipeline on a list of questions.

Usage: evaluate.py MUSTER QUESTIONS.tsv DOCS [SET]

A line of the list holds a set's name, a question, and a pattern that a brief with the answer matches
("-" if the documents have no answer), with tabs between them.
"""

import collections
import json
import re
import subprocess
import sys
import time
from typing import Any


def ask(muster: str, question: str, docs: str) -> dict[str, Any]:
    """The last output of each agent."""
    run = subprocess.run([muster, "demo", question, "--docs", docs, "--json"], capture_output=True, text=True)
    if not run.stdout:
        sys.exit(run.stderr)
    return {result["agent"]: result["output"] for result in json.loads(run.stdout)["results"]}


def judge(draft: dict[str, Any], pattern: str) -> str:
    if pattern == "-":
        return "off-topic, ANSWERED" if draft["answered"] else "off-topic, declined"
    if not draft["answered"]:
        return "on-topic, DECLINED"
    brief = " ".join(f"{statement['topic']} {statement['text']}" for statement in draft["statements"])
    return "on-topic, right" if re.search(pattern, brief) else "on-topic, WRONG"


def main(muster: str, questions: str, docs: str, only: str | None = None) -> None:
    totals: collections.Counter[tuple[str, str]] = collections.Counter()
    with open(questions, encoding="utf-8") as lines:
        cases = [line.rstrip("\n").split("\t") for line in lines]
    for name, question, pattern in cases:
        if only in (None, name):
            start = time.monotonic()
            outputs = ask(muster, question, docs)
            draft, verdict = outputs["writer"], outputs["reviewer"]["verdict"]
            outcome = judge(draft, pattern)
            totals[name, outcome] += 1
            print(f"{outcome:20} {draft['confidence']:.2f} {verdict} {time.monotonic() - start:.2f}s {question}")
    for (name, outcome), count in sorted(totals.items()):
        print(f"{count:3} {name}: {outcome}")


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
