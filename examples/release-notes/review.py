"""Holds a draft to the length that its store allows."""

import json
import os
import sys
from pathlib import Path


def main() -> None:
    draft = json.load(sys.stdin)
    config = json.loads(Path(os.environ["MUSTER_CONTEXT_FILE"]).read_text(encoding="utf-8"))["config"]
    limit, length = config["limits"][draft["store"]], len(draft["text"])
    print(f"{draft['store']}: {length} of {limit} characters", file=sys.stderr)
    verdict = "APPROVED" if 0 < length <= limit else "NEEDS_REVISION"
    json.dump({"store": draft["store"], "verdict": verdict, "limit": limit, "text": draft["text"]}, sys.stdout)


if __name__ == "__main__":
    main()
