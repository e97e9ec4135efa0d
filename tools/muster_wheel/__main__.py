"""`make wheel`: builds the wheel, checks it, and only then puts it in the given folder."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import check, data, nats_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--profile", default="release", help="Cargo's profile")
    args = parser.parse_args()

    data.prepare(needs_server=True)
    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "maturin", "build", "--profile", args.profile, "--out", work]
        # A wheel of the profile `dev` is only for trying a change, so it is quick to make and may be large.
        if args.profile == "dev":
            command += ["--compression-level", "1"]
        if status := subprocess.run(command, cwd=data.SOURCE).returncode:
            sys.exit(status)
        [wheel] = Path(work).iterdir()
        for fault in check.platform_faults(wheel):
            sys.exit(f"error: the wheel's tag is not true: {fault}\n  help: {nats_server.REMEDY}")
        for fault in check.size_faults(wheel):
            if args.profile != "dev":
                sys.exit(f"error: the wheel is too large: {fault}")
        args.folder.mkdir(parents=True, exist_ok=True)
        # So that a pattern finds one wheel, also after the version or the tag has changed.
        for earlier in args.folder.glob("muster_agents-*.whl"):
            earlier.unlink()
        built = Path(shutil.move(wheel, args.folder))
    print(f"{built}: {built.stat().st_size / 1e6:.1f} MB")


main()
