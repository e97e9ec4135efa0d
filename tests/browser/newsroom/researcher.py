"""Reports progress for as long as the file `hold` exists, and then answers."""

import json
import sys
import time
from pathlib import Path

topic = json.load(sys.stdin)["topic"]
while Path("hold").exists():
    print("reading the sources", file=sys.stderr, flush=True)
    time.sleep(0.2)
json.dump({"claims": [f"{topic}: confirmed", "Two sources agree"], "confidence": 0.86}, sys.stdout)
