"""Runs the examples of docs/guides/client.md, and compares what they print with what the page shows."""

import os
import re
import sys
from pathlib import Path

from system import System

GUIDE = Path(__file__).parents[3] / "docs/guides/client.md"


def test_the_examples_print_what_the_guide_says(tmp_path: Path) -> None:
    manifest, agent, *blocks = re.findall(r"^```\w+\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    system = System(tmp_path)
    system.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{system.env['PATH']}"
    system.write("muster.toml", manifest)
    system.write("greeter.py", agent)
    try:
        system.start_dev()
        system.env["MUSTER_URL"] = f"http://{system.address}"
        for program, printed in zip(blocks[::2], blocks[1::2], strict=True):
            done = system.run(sys.executable, "-W", "error", "-c", program)
            assert (done.stdout, done.stderr) == (printed, "")
    finally:
        system.close()
