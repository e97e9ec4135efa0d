"""The bounds that the figures should keep."""

from bench import Figures
from installs import BROKERS

# Each is a figure, what it is divided by, and the bound that the quotient should keep.
TARGETS = [
    ("muster runs/s", "bare tasks/s", ">=", 0.12),
    ("muster runs/s", "autogen tasks/s", ">=", 1.25),
    ("muster runs/s", "celery tasks/s", ">=", 5),
    ("muster three-step runs/s", "celery chains/s", ">=", 7),
    ("muster p50 ms", "celery p50 ms", "<=", 0.6),
    ("muster p50 ms", "autogen p50 ms", "<=", 1.2),
    ("muster Python def runs/s", "celery tasks/s", ">=", 3),
    ("muster Python async runs/s", "celery tasks/s", ">=", 3),
    ("muster workflows/s, no sync", "temporal workflows/s, no sync", ">=", 1),
    ("muster workflows/s, synced", "temporal workflows/s, synced", ">=", 1),
    ("muster workflows/s, no sync", "dbos workflows/s, no sync", ">=", 1),
    ("muster workflows/s, synced", "dbos workflows/s, synced", ">=", 1),
    *((f"runs retired/s on {broker}", f"runs admitted/s on {broker}", ">=", 1) for broker in BROKERS),
    ("runs/s with retention", "runs/s with no retention", ">=", 0.7),
    # Steady growth from nothing would give 1.67.
    ("disk MiB, last third", "disk MiB, middle third", "<=", 1.15),
    ("broker MiB, last third", "broker MiB, middle third", "<=", 1.15),
    ("agent takeover p90 s", "", "<=", 0.5),
    ("leader takeover p90 s", "", "<=", 0.5),
    ("idle agent MiB", "", "<=", 20),
    ("leader MiB with 10,000 open runs", "", "<=", 250),
    ("50 ms tasks/s, 8 x 8 slots", "50 ms tasks/s, 1 x 8 slots", ">=", 7.2),
    ("50 ms tasks/s, 8 x 4 slots", "50 ms tasks/s, 1 x 4 slots", ">=", 7.2),
    ("runs/s at 10000", "runs/s at 100000", "<=", 1.5),
    ("runs list ms at 100000", "runs list ms at 10000", "<=", 1.5),
    ("runs show ms at 100000", "runs show ms at 10000", "<=", 1.5),
    ("runs list --label ms at 100000", "runs list --label ms at 10000", "<=", 1.5),
    ("Client::runs by label ms at 100000", "Client::runs by label ms at 10000", "<=", 1.5),
    ("runs/s traced", "runs/s untraced", ">=", 0.8),
    ("MiB for 10,000 sleeping runs", "", "<=", 20),
    ("leases for 10,000 sleeping runs", "", "<=", 0),
    ("timer p99 s", "", "<=", 1),
    ("timer earliest s", "", ">=", 0),
    ("ms a call, 2,000 in a row", "ms a call, 200 in a row", "<=", 1.5),
    ("runs/s, three calls", "runs/s, three steps", ">=", 0.5),
]


def print_verdicts(figures: Figures) -> None:
    for figure, base, relation, bound in TARGETS:
        divisor = figures.get(base) if base else 1
        if figure in figures and divisor:
            quotient = figures[figure] / divisor
            verdict = "met" if (quotient >= bound if relation == ">=" else quotient <= bound) else "MISSED"
            print(f"{' / '.join(filter(None, (figure, base))):72}{quotient:9.3f} {relation} {bound:<6}{verdict}")
