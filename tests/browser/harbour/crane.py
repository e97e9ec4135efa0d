"""Reports its input as progress for as long as the file `hold` exists."""

import json
import sys
import time
from pathlib import Path

cargo = json.load(sys.stdin)
while Path("hold").exists():
    print(cargo, file=sys.stderr, flush=True)
    time.sleep(0.2)
json.dump({"confidence": 0.86}, sys.stdout)
