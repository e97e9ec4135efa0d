"""Works out, without Muster, what a changed classifier does to each ticket. Prints the findings by ticket, as JSON."""

import contextlib
import io
import json
import runpy
import sys

ROUTABLE = {"billing", "account", "bug", "shipping", "other"}


def classified(main, ticket):
    sys.stdin, output = io.StringIO(json.dumps(ticket)), io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
            main()
    except SystemExit:
        return None
    return json.loads(output.getvalue())


def findings(old, new):
    if old is None or new is None:
        return ["failed"] * (old is not None) + ["fixed"] * (new is not None), []
    fields = sorted(key for key in old if old[key] != new[key])
    flips = (old["confidence"] < 0.6) != (new["confidence"] < 0.6) or old["pressing"] != new["pressing"]
    return ["breaks"] * (new["topic"] not in ROUTABLE) + ["flips"] * flips + ["changed"] * bool(fields), fields


old_main, new_main = (runpy.run_path(name)["main"] for name in ("classify.py", "classify_next.py"))
with open("tickets.jsonl") as lines:
    tickets = [json.loads(line) for line in lines]
print(json.dumps({t["id"]: findings(classified(old_main, t), classified(new_main, t)) for t in tickets}))
