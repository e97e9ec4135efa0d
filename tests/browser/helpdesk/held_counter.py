"""Changes one line in the middle of a text. It holds back its answer to the text "last" while `hold` exists."""

import json
import sys
import time
from pathlib import Path

text = json.load(sys.stdin)
while text == "last" and Path("hold").exists():
    time.sleep(0.05)
json.dump(text.replace("line 20\n", "line twenty\nand a half\n"), sys.stdout)
