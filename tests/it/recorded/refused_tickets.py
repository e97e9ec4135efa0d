"""Prints which tickets the narrowed contract of `recorded.rs` refuses, and where. It shares no code with Muster.

Usage: refused_tickets.py TICKETS.jsonl
"""

import json
import sys
from pathlib import Path

refused = {}
for number, line in enumerate(Path(sys.argv[1]).read_text().splitlines(), 1):
    ticket = json.loads(line)
    paths = []
    if not 4 <= len(ticket["body"]) <= 60:
        paths.append("$.body")
    if ticket.get("plan") not in ("free", "team"):
        paths.append("$.plan")
    if paths:
        refused[f"day-{number}"] = paths
print(json.dumps(refused))
