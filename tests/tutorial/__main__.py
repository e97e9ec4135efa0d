import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from .model import scripted_model
from .page import Command, steps
from .reader import Reader
from .shell import Mismatch

PAGE = Path(__file__).parents[2] / "docs/start/tutorial.md"


def follow(reader: Reader) -> None:
    todo = list(steps(PAGE.read_text(encoding="utf-8")))
    first_run = next(step for step in todo if isinstance(step, Command) and step.text.startswith("muster run"))
    start = time.monotonic()
    for step in todo:
        if isinstance(step, Command):
            print(f"{time.monotonic() - start:5.1f} s  $ {step.text.splitlines()[0]}", flush=True)
        reader.take(step)
        if step is first_run:
            seconds = time.monotonic() - start
    print(f"All {len(todo)} steps hold. The first run had ended after {seconds:.1f} s, with the installation.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m tests.tutorial", description="Follows the tutorial.")
    parser.add_argument("wheel", type=Path, help="the file that `make wheel` builds")
    wheel = parser.parse_args().wheel.resolve()
    if not wheel.is_file():
        parser.error(f"there is no {wheel}; build it with `make wheel`")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, scripted_model() as model:
        reader = Reader(Path(folder), wheel, model.server_port)
        with closing(reader.shell):
            try:
                follow(reader)
            except Mismatch as mismatch:
                for log in Path(folder).glob("*/dev.log"):
                    print(f"The end of dev.log:\n{log.read_text(errors='replace')[-4000:]}", file=sys.stderr)
                sys.exit(f"{PAGE.name}: {mismatch}")


main()
