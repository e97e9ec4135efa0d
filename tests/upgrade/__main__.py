"""Replaces a release's leaders and agents with today's, one by one under load. A failure keeps its folder."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from .load import MANIFEST
from .project import Project, Release, find_nats_server
from .rollout import Rollout

ORDERS = {"leaders-first": ["leader", "rust", "python"], "agents-first": ["python", "rust", "leader"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.upgrade", description=__doc__)
    parser.add_argument("old", type=Path, help="the folder that tools/build-release has filled")
    parser.add_argument("new", type=Path, help="the folder of today's programs, with examples/test-agent")
    parser.add_argument("--only", choices=ORDERS, help="leave out the other order")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    old = Release("old", args.old.resolve(), args.old.resolve() / "sdk/python")
    new = Release("new", args.new.resolve(), Path(__file__).resolve().parents[2] / "sdk/python")
    server, folder = find_nats_server(new), Path(tempfile.mkdtemp(prefix="muster-upgrade-"))

    for name in [args.only] if args.only else ORDERS:
        began = time.monotonic()
        try:
            with contextlib.closing(Project(folder / name, MANIFEST, server)) as project:
                runs = Rollout(project, old, new).run(ORDERS[name])
        except BaseException:
            print(f"{name} failed; the logs and the broker's data are in {folder / name}", file=sys.stderr)
            raise
        print(f"{name}: {runs} runs, each with the right output, in {time.monotonic() - began:.0f} s", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
