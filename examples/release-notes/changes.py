"""Lists what users would notice in a git log that follows Conventional Commits."""

import json
import re
import subprocess
import sys

KINDS = {"feat": "new", "perf": "faster", "fix": "fixed"}
SUBJECT = re.compile(r"(\w+)(?:\([^)]*\))?!?: +(.+?)(?: +\(#\d+\))?\.?")


def main() -> None:
    request = json.load(sys.stdin)
    revisions = request["range"]
    command = ["git", "-C", request["repo"], "log", "--no-merges", "--format=%s", "--end-of-options"]
    log = subprocess.run([*command, revisions, "--"], stdout=subprocess.PIPE, encoding="utf-8", errors="replace")
    if log.returncode:
        sys.exit(65)  # git has said why, and would say the same again

    matches = filter(None, map(SUBJECT.fullmatch, log.stdout.splitlines()))
    found = dict.fromkeys((KINDS[m[1]], m[2][0].upper() + m[2][1:]) for m in matches if m[1] in KINDS)
    if not found:
        print(f"no commit in {revisions} starts with feat:, perf: or fix:", file=sys.stderr)
        sys.exit(65)
    json.dump({"changes": [{"kind": kind, "text": text} for kind, text in found]}, sys.stdout)


if __name__ == "__main__":
    main()
