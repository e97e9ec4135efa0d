"""Measures Muster and its peers. docs/operations/performance.md has the method.

It exits with 1 if anything could not be measured. A target that is missed is only printed.
"""

import argparse
import sys
import time
from pathlib import Path

from bench import Bench
from durable import durable
from finding import labels
from history import expiry, stored
from in_code import code, sleeping, timers
from installs import nats_server, version_of
from memory import memory
from peers import peers
from rig import Failed, exit_on_signals
from scale import CASES, scale
from sustained import sustained
from takeover import takeover
from targets import print_verdicts
from throughput import brokers, cpu, lanes, replicas, tracing

SECTIONS = {
    section.__name__: section
    for section in (
        *(peers, durable, cpu, takeover, stored, expiry, sustained, brokers),
        *(memory, replicas, labels, tracing, lanes, code, sleeping, timers, scale),
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of muster, muster-leader, muster-agent, examples/load")
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--size", type=float, default=1, help="multiplies counts and times, such as 0.1 for a try")
    parser.add_argument("--rounds", type=int, default=5, help="after the warm-up")
    parser.add_argument("--broker", default="newest", help="2.9, 2.10, newest, or the path of a nats-server")
    parser.add_argument("--cases", nargs="*", default=[], help=f"for `scale`: some of {', '.join(CASES)}")
    args = parser.parse_intermixed_args()
    for kind, names, known in (("section", args.sections, list(SECTIONS)), ("case", args.cases, list(CASES))):
        for name in names:
            if name not in known:
                parser.error(f"there is no {kind} {name}; choose from {', '.join(known)}")
    if args.size <= 0 or args.rounds < 1:
        parser.error("--size and --rounds must be more than 0")
    for program in ("muster", "muster-leader", "muster-agent", "examples/load"):
        if not (args.programs / program).exists():
            parser.error(f"there is no {args.programs / program}; `make bench-programs` builds it in target/release")
    return args


def main() -> None:
    args = parse_arguments()
    exit_on_signals()
    bench = Bench(args.programs.resolve(), args.broker, args.size, args.rounds, args.cases)
    try:
        print(f"The broker is {version_of(nats_server(bench.broker, bench.programs))}, unless a figure names another.")
    except Failed as error:
        sys.exit(f"{error}\nTo use a nats-server of your own, give its path as --broker, or as BROKER to make.")
    if bench.size != 1:
        print(f"Counts and times are {bench.size} of those that the figures name, so this is only a try.")

    began = time.monotonic()
    try:
        for name in args.sections or SECTIONS:
            print(f"\n== {name}", flush=True)
            section_began = time.monotonic()
            with bench.attempt(f"the section {name}"):
                SECTIONS[name](bench)
            print(f"({name} took {time.monotonic() - section_began:.0f} s)", flush=True)
    finally:
        for rig in bench.filled.values():
            rig.close()
        print(f"\n== targets, after {time.monotonic() - began:.0f} s")
        print_verdicts(bench.figures)
    if bench.failures:
        sys.exit(f"\nFAILED: {'; '.join(bench.failures)}")


if __name__ == "__main__":
    main()
