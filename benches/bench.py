"""What every section is given: the settings of this benchmark, and the place for its figures and its failures."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from installs import nats_server
from rig import IN_FLIGHT, MANIFEST, Failed, Rig

Figures = dict[str, float]
Measures = dict[str, Callable[[], float]]


@dataclass
class Bench:
    programs: Path
    broker: str
    size: float
    rounds: int
    cases: list[str]
    """The cases of the section `scale`. With none, it runs all."""
    figures: Figures = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    filled: dict[str, Rig] = field(default_factory=dict)
    """By broker: a system with 100,000 runs stored, which one section has left for another."""

    def sized(self, count: int) -> int:
        return max(round(count * self.size), 1)

    def rig(self, broker: str = "", nodes: int = 1, jetstream: str = "", manifest: str = MANIFEST) -> Rig:
        return Rig(self.programs, nats_server(broker or self.broker, self.programs), nodes, jetstream, manifest)

    def rate(self, rig: Rig, target: str, count: int, in_flight: int = IN_FLIGHT) -> Callable[[], float]:
        """A measure of runs a second."""
        return lambda: rig.load("runs", target, self.sized(count), in_flight)["per_second"]

    def record(self, figures: Figures) -> None:
        self.figures |= figures
        for name, value in figures.items():
            print(f"{name:52}{value:12.2f}", flush=True)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Reports an error in the block, and lets the benchmark go on."""
        try:
            yield
        except Exception as error:
            self.failures.append(what)
            print(f"FAILED {what}: {error if isinstance(error, Failed) else repr(error)}", flush=True)

    def in_turns(self, measures: Measures) -> None:
        """Records the median of each measure. They take turns, so that a machine whose speed drifts treats them alike.

        The first round is a warm-up. A measure that fails is not tried again, and gets no figure.
        """
        samples: dict[str, list[float]] = {name: [] for name in measures}
        for _ in range(1 + self.rounds):
            earlier, samples = samples, {}
            for name, values in earlier.items():
                with self.attempt(name):
                    samples[name] = [*values, measures[name]()]
        self.record({name: statistics.median(values[1:]) for name, values in samples.items()})

    def side_by_side(self, *systems: Callable[["Bench", contextlib.ExitStack], Measures]) -> None:
        """Starts the systems, and measures in turns all that did start. Each puts its rigs on the stack."""
        measures: Measures = {}
        with contextlib.ExitStack() as stack:
            for start in systems:
                with self.attempt(f"starting {start.__name__}"):
                    measures |= start(self, stack)
            self.in_turns(measures)
