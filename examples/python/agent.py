"""Summarizes an article by the sentence that has most of its words."""

import re
from collections import Counter
from dataclasses import dataclass

import muster


@dataclass
class Article:
    body: str


@dataclass
class Summary:
    text: str


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


@muster.agent
def summarize(task: muster.Task[Article]) -> muster.Reply[Summary]:
    counts = Counter(words(task.input.body))
    if not counts:
        raise muster.Permanent("the article has no words")
    task.progress(0.5, "weighing the sentences")

    def share(sentence: str) -> float:
        return sum(counts[word] for word in set(words(sentence))) / counts.total()

    best = max(re.split(r"(?<=[.!?])\s+", task.input.body.strip()), key=share)
    return muster.Reply(Summary(best), confidence=share(best))


if __name__ == "__main__":
    summarize.serve()
