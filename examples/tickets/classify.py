"""Finds a ticket's topic by keywords. The confidence is that topic's share of the keywords found."""

import json
import re
import sys

TOPICS = {
    "billing": {"charged", "refund", "invoice", "tax", "payment"},
    "account": {"password", "login", "locked", "account"},
    "bug": {"error", "crash", "broken", "freezes"},
    "shipping": {"parcel", "tracking", "delivery"},
}
PRESSING = {"urgent", "outage", "locked"}


def main() -> None:
    ticket = json.load(sys.stdin)
    words = set(re.findall(r"\w+", ticket["body"].lower()))
    if not words:
        print(f"{ticket['id']} has no words to classify", file=sys.stderr)
        sys.exit(65)  # fails for good; any other code is retried

    hits = {topic: len(words & keywords) for topic, keywords in TOPICS.items()}
    best, total = max(hits, key=hits.__getitem__), sum(hits.values())
    topic, confidence = (best, hits[best] / total) if total else ("other", 0.0)
    labels = {"topic": topic, "pressing": bool(words & PRESSING), "confidence": confidence}
    json.dump({"id": ticket["id"], "plan": ticket["plan"], **labels}, sys.stdout)


if __name__ == "__main__":
    main()
