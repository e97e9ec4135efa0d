"""The command line. A trial that fails keeps its folder, with every log and the broker's data."""

import argparse
import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import keys, memory, overload, workload
from .faults import SECONDS
from .operations import OPERATIONS
from .system import System
from .trial import trial

PARTS = ["node", "cluster", "keys", "overload", "memory"]
# `local` is the one that `muster` finds, which NATS_SERVER_BIN can choose. tools/nats-server fetches the others.
SERVERS = ["local", "2.10", "newest"]
SHOWN = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of the programs and of examples/test-agent")
    parser.add_argument("--seed", type=int, default=1, help="decides the inputs and the schedule of faults")
    parser.add_argument("--runs", type=int, default=10_000, help="in all; the cluster gets half if both take part")
    parser.add_argument("--faults", type=int, default=120, help="likewise; the operations come on top")
    parser.add_argument("--kind", choices=[*SECONDS, *OPERATIONS], action="append", help="leave out the other faults")
    parser.add_argument("--inputs", type=int, default=300, help="how many inputs of 1 MiB the part `memory` queues")
    parser.add_argument("--only", choices=PARTS, action="append", help="leave out the other parts")
    parser.add_argument(
        "--server", choices=SERVERS, help="the nats-server; by default `newest` for the cluster, and else `local`"
    )
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    programs, folder, failed = args.programs.resolve(), Path(tempfile.mkdtemp(prefix="muster-chaos-")), False

    for part in args.only or PARTS:
        server = _find_server(args.server or ("newest" if part == "cluster" else "local"), programs)
        print(f"{part}, seed {args.seed}, {_output_of(server, '--version')}", flush=True)
        breaches = _run(part, programs, server, folder / part, args)
        print(
            "".join(f"  BROKEN {breach}\n" for breach in breaches[:SHOWN]) + f"  {len(breaches)} breaches", flush=True
        )
        failed |= bool(breaches)
    if failed:
        print(f"the evidence is in {folder}")
    else:
        shutil.rmtree(folder)
    return int(failed)


def _run(part: str, programs: Path, server: Path, folder: Path, args: argparse.Namespace) -> list[str]:
    if part == "keys":
        with contextlib.closing(System(programs, server, folder, keys.MANIFEST)) as system:
            return keys.keys(system, args.seed, args.runs // 5, max(args.faults // 5, 2))
    if part == "overload":
        with contextlib.closing(System(programs, server, folder, overload.MANIFEST)) as system:
            return overload.overload(system, args.seed, args.runs)
    if part == "memory":
        with contextlib.closing(System(programs, server, folder, memory.MANIFEST)) as system:
            return memory.memory(system, args.inputs)
    runs, faults = args.runs, args.faults
    if {"node", "cluster"} <= set(args.only or PARTS):
        runs, faults = (n // 2 if part == "cluster" else n - n // 2 for n in (runs, faults))
    nodes = 3 if part == "cluster" else 1
    with contextlib.closing(System(programs, server, folder, workload.MANIFEST, nodes)) as system:
        return trial(system, args.seed, runs, faults, args.kind or ())


def _find_server(name: str, programs: Path) -> Path:
    if name == "local":
        return Path(_output_of(programs / "muster", "nats-server"))
    return Path(_output_of(Path(__file__).parents[2] / "tools/nats-server", name))


def _output_of(*command: Path | str) -> str:
    return subprocess.check_output(command, text=True).strip()


if __name__ == "__main__":
    sys.exit(main())
