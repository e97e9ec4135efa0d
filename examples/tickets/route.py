"""Picks a queue from a ticket's topic, and a priority from its urgency and plan. 1 comes first."""

import json
import sys

QUEUES = {"billing": "finance", "account": "identity", "bug": "engineering", "shipping": "logistics"}


def main() -> None:
    ticket = json.load(sys.stdin)
    priority = 3 - ticket["pressing"] - (ticket["plan"] == "enterprise")
    queue = QUEUES.get(ticket["topic"], "front-desk")
    json.dump({"id": ticket["id"], "queue": queue, "priority": priority}, sys.stdout)


if __name__ == "__main__":
    main()
