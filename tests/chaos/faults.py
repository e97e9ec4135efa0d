"""A seeded schedule of faults, and doing them."""

import contextlib
import random
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from .broker import Node
from .evidence import Fault
from .system import Replica, System
from .workload import SLOW

# How long each kind lasts, in seconds. The lease is the default of 5.
SECONDS = {
    "kill": (0.2, 2.0),
    "pause": (3.0, 9.0),
    "cut": (0.5, 9.0),
    "restart": (0.0, 1.0),
    "outage": (6.0, 8.0),
    "node loss": (6.0, 12.0),
    "partition": (10.0, 14.0),
}
OF_REPLICAS = [(kind, whom) for kind in ("kill", "pause", "cut") for whom in ("agent", "leader")]
OF_ONE_NODE = [("restart", "broker"), ("outage", "broker")]
OF_A_CLUSTER = [("node loss", "broker"), ("partition", "broker")]
# The seconds that a broker is left alone after a fault of its own, so that work goes on and its nodes catch up.
RECOVERY = {"restart": 3.0, "outage": 3.0, "node loss": 6.0, "partition": 6.0}


@dataclass
class Planned:
    kind: str
    whom: str
    # Chooses the victim among those that there are.
    pick: int
    lasts: float
    # From its beginning to that of the next. Faults overlap, unless they have the same victim.
    gap: float


def schedule(dice: random.Random, count: int, clustered: bool) -> list[Planned]:
    """Deals from a shuffled deck, so that even a short schedule has every kind."""
    deck, plan = OF_REPLICAS + (OF_A_CLUSTER if clustered else OF_ONE_NODE), list[Planned]()
    broker_is_free_in = 0.0
    while len(plan) < count:
        for kind, whom in dice.sample(deck, len(deck)):
            lasts, gap = dice.uniform(*SECONDS[kind]), dice.uniform(1, 3)
            if whom == "broker":
                if broker_is_free_in > 0:
                    plan[-1].gap += broker_is_free_in
                broker_is_free_in = lasts + RECOVERY[kind]
            broker_is_free_in -= gap
            plan.append(Planned(kind, whom, dice.randrange(1 << 16), lasts, gap))
    return plan[:count]


def inflict(system: System, plan: list[Planned]) -> list[Fault]:
    """Returns once every fault is mended."""
    latest: dict[object, Future[Fault]] = {}
    begun = []
    exposed = [replica for replica in system.replicas if replica.name != SLOW]
    with ThreadPoolExecutor(len(system.replicas) + 1) as pool:
        for planned in plan:
            victims = [replica for replica in exposed if (replica.name == "leader") == (planned.whom == "leader")]
            victims = [one for one in victims if one not in latest or latest[one].done()] or victims
            victim = None if planned.whom == "broker" else victims[planned.pick % len(victims)]
            if victim in latest:
                latest[victim].result()
            latest[victim] = pool.submit(_do, system, planned, victim)
            begun.append(latest[victim])
            time.sleep(planned.gap)
    return [fault.result() for fault in begun]


def _do(system: System, planned: Planned, replica: Replica | None) -> Fault:
    if replica:
        pid, name, harm = replica.process.pid, replica.log.stem, _harm_replica(planned.kind, replica)
    else:
        node = _busiest_node(system, planned.pick)
        pid, name, harm = None, node.name, _harm_node(planned.kind, system, node)
    began = time.time()
    with harm:
        time.sleep(planned.lasts)
    fault = Fault(planned.kind, name, pid, began, time.time())
    time.sleep(RECOVERY.get(planned.kind, 0))
    return fault


def _busiest_node(system: System, pick: int) -> Node:
    """The node that leads one of the streams that matter most. To lose a follower would prove little."""
    nodes = system.broker.nodes
    if len(nodes) == 1:
        return nodes[0]
    with contextlib.closing(system.broker.connect()) as nats:
        leader = nats.info(["inbox", "log", "result"][pick % 3])["cluster"].get("leader")
    return next((node for node in nodes if node.name == leader), nodes[0])


@contextlib.contextmanager
def _harm_replica(kind: str, replica: Replica) -> Iterator[None]:
    if replica.process.poll() is not None:
        raise RuntimeError(
            f"a replica has exited by itself, with status {replica.process.returncode}; see {replica.log}"
        )
    if kind == "kill":
        replica.kill()
        yield
        replica.start()
    elif kind == "pause":
        replica.process.send_signal(signal.SIGSTOP)
        yield
        replica.process.send_signal(signal.SIGCONT)
    else:
        for proxy in replica.link.proxies:
            proxy.silence()
        yield
        for proxy in replica.link.proxies:
            proxy.reset()


@contextlib.contextmanager
def _harm_node(kind: str, system: System, node: Node) -> Iterator[None]:
    if kind == "partition":
        for route in system.broker.routes_of(node):
            route.silence()
        yield
        for route in system.broker.routes_of(node):
            route.reset()
    else:
        node.kill()
        yield
        node.start()
