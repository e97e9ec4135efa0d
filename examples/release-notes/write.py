"""Writes one store's notes: all changes at first, and fewer when the reviewer or a person asks."""

import json
import os
import re
import sys
from pathlib import Path

ORDER = ["new", "faster", "fixed"]


def render(lines: list[str], shown: int) -> str:
    rest = [f"…and {len(lines) - shown} more."] if shown < len(lines) else []
    return "\n".join(lines[:shown] + rest)


def main() -> None:
    job = json.load(sys.stdin)
    revision = json.loads(Path(os.environ["MUSTER_CONTEXT_FILE"]).read_text(encoding="utf-8"))["revision"] or {}
    previous, feedback = revision.get("previous") or {}, revision.get("feedback")

    # A round sees only the latest feedback, so the draft carries what earlier rounds asked for.
    omitted, limit = previous.get("omitted", []), previous.get("limit")
    if isinstance(feedback, str):
        omitted += re.findall(r'"([^"]+)"', feedback.lower())
    elif feedback:
        limit = feedback["limit"]

    changes = sorted(job["changes"], key=lambda change: ORDER.index(change["kind"]))
    lines = [f"{change['kind'].capitalize()}: {change['text']}" for change in changes]
    lines = [line for line in lines if not any(phrase in line.lower() for phrase in omitted)]
    shown = len(lines)
    while limit and shown and len(render(lines, shown)) > limit:
        shown -= 1
    json.dump({"store": job["store"], "text": render(lines, shown), "omitted": omitted, "limit": limit}, sys.stdout)


if __name__ == "__main__":
    main()
