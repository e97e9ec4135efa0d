"""Streams lose nothing and cost little, with real processes that are killed. The handlers are in `tellers.py`."""

import asyncio
import os
import random
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import nats
import pytest
from proxy import Fault, Proxy
from system import System, eventually

import muster
from muster.client import Event, Gap, ProgressEvent, ResetEvent, Rewrite, Token

MANIFEST = f"""
name = "tales"
leader = {{ replicas = 0 }}
limits = {{ suspend_after = "0s" }}

[agents.teller]
worker = ["{sys.executable}", "{Path(__file__).with_name("tellers.py")}"]
concurrency = 100
replicas = 0
"""
CASES = ["plain", "checkpointed", "sleeping", "asking", "failing_once"]
STREAMS = 100
# It only ends a test that hangs.
DEADLINE = 400


@pytest.fixture
def system(tmp_path: Path) -> Iterator[System]:
    system = System(tmp_path)
    system.write("muster.toml", MANIFEST)
    try:
        system.start_dev()
        system.start("leader")
        system.start("teller")
        yield system
    finally:
        system.close()


def broker_url(system: System) -> str:
    return (system.folder / ".muster/broker.url").read_text().strip()


def serve(system: System, label: str, address: str = "") -> str:
    if not address:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
    system.spawn(label, "serve", "--listen", address, NATS_URL=broker_url(system))
    with muster.Client(f"http://{address}", timeout=DEADLINE) as client:
        client.agents()
    return address


def broker_pid(system: System) -> int | None:
    """Of the broker that this test's `muster dev` has started."""
    for thread in Path(f"/proc/{system.processes['dev'].pid}/task").iterdir():
        try:
            for child in (thread / "children").read_text().split():
                if b"nats-server" in Path(f"/proc/{child}/cmdline").read_bytes().partition(b"\0")[0]:
                    return int(child)
        except (FileNotFoundError, ProcessLookupError):
            continue
    return None


async def times_of_writes(system: System) -> list[list[float]]:
    """For each task, when the broker stored each batch of its text."""
    connection = await nats.connect(broker_url(system))
    try:
        jetstream, times = connection.jetstream(timeout=60), defaultdict(list)
        state = (await jetstream.stream_info("muster_tales_text")).state
        assert state.messages == state.last_seq, "some writes are no longer there to be counted"
        batches = await jetstream.subscribe("muster.tales.text.>", stream="muster_tales_text", ordered_consumer=True)
        for _ in range(state.messages):
            batch = await batches.next_msg(60)
            times[batch.subject].append(batch.metadata.timestamp.timestamp())
        return list(times.values())
    finally:
        await connection.close()


def busiest_second(times: list[float]) -> int:
    return max(sum(start <= time < start + 1 for time in times) for start in times)


@dataclass
class Watcher:
    """Keeps a run's text, as a chat page would."""

    text: str = ""
    drops: int = 0
    heard: int = 0

    def take_token(self, token: Token) -> None:
        assert not isinstance(token, Gap)
        self.text = token.text if isinstance(token, Rewrite) else self.text + token
        self.drops += isinstance(token, Rewrite)
        self.heard += 1

    def take_event(self, event: Event) -> None:
        """This forgives nothing, whereas `tokens()` would hide a chunk that came twice."""
        if isinstance(event, ResetEvent):
            self.text, self.drops = "", self.drops + 1
        elif isinstance(event, ProgressEvent) and event.chunk:
            assert event.offset == len(self.text), event
            self.text += event.chunk
            self.heard += 1


async def watch_async(client: muster.AsyncClient, id: str, watcher: Watcher) -> None:
    async for token in (tokens := client.run(id).tokens(timeout=DEADLINE)):
        watcher.take_token(token)
        assert tokens.text == watcher.text


def watch_tokens(client: muster.Client, id: str, watcher: Watcher) -> None:
    for token in (tokens := client.run(id).tokens(timeout=DEADLINE)):
        watcher.take_token(token)
        assert tokens.text == watcher.text


def watch_events(client: muster.Client, id: str, watcher: Watcher) -> None:
    for event in client.run(id).events(timeout=DEADLINE):
        watcher.take_event(event)


def cut_at_random(head: str) -> Fault:
    # Some connections must last for the whole of the last event, which is the report.
    return Fault(after=random.randrange(random.choice([800, 4000, 4000, 30_000])), is_silent=random.random() < 0.05)


def test_100_streams_end_with_the_final_text_through_cuts_and_kills(system: System) -> None:
    addresses = [serve(system, "first"), serve(system, "second")]
    with Proxy(addresses[0]) as first, Proxy(addresses[1]) as second:
        first.choose = second.choose = cut_at_random
        watchers = asyncio.run(watch_through_faults(system, addresses, [first.url, second.url]))
    cuts = first.cuts + second.cuts
    writes = asyncio.run(times_of_writes(system))
    busiest = max(map(busiest_second, writes))
    print(
        f"\n{len(watchers)} streams, {sum(len(each.text) for each in watchers)} characters, "
        f"{len(cuts)} cuts ({sum(cut.is_silent for cut in cuts)} silent), "
        f"{sum(each.drops for each in watchers)} texts taken back; "
        f"{sum(map(len, writes))} writes, and at most {busiest} for one stream in one second"
    )
    assert len(cuts) > STREAMS and first.cuts and second.cuts
    assert len(writes) == STREAMS and busiest < 20


async def watch_through_faults(system: System, addresses: list[str], proxies: list[str]) -> list[Watcher]:
    ids = [f"tale-{number}" for number in range(STREAMS)]
    watchers = {id: Watcher() for id in ids}
    unwatched, watched = random.sample(ids, STREAMS), []
    watching: list[asyncio.Future[None]] = []
    threads, loop = ThreadPoolExecutor(STREAMS), asyncio.get_running_loop()

    def open_streams(count: int) -> None:
        for _ in range(count):
            watched.append(id := unwatched.pop())
            if way := (None, watch_tokens, watch_events)[len(watched) % 3]:
                watching.append(loop.run_in_executor(threads, way, blocking, id, watchers[id]))
            else:
                watching.append(asyncio.create_task(watch_async(client, id, watchers[id])))

    async def until(condition) -> None:
        while not condition():
            for each in watching:
                if each.done():
                    await each
            assert loop.time() < deadline, system.log()[-3000:]
            await asyncio.sleep(0.1)

    async def all_streams_move() -> None:
        before = {id: watchers[id].heard for id in watched}
        await until(lambda: all(watchers[id].heard > heard for id, heard in before.items()))

    def have_all_started(times: int) -> bool:
        files = [system.folder / f"{id}.talking" for id in ids]
        return all(file.exists() and file.stat().st_size >= times for file in files)

    async def start(id: str, case: str) -> None:
        run = await direct.start("teller", {"case": case, "key": id}, id=id)
        if case == "asking":
            await run.next_wait(timeout=DEADLINE)
            await run.answer("Ada. ")

    deadline = loop.time() + DEADLINE
    options = {"timeout": DEADLINE, "silence": 3}
    async with (
        muster.AsyncClient([f"http://{address}" for address in addresses], timeout=DEADLINE) as direct,
        muster.AsyncClient(proxies, **options) as client,
    ):
        with threads, muster.Client(proxies[::-1], **options) as blocking, ExitStack() as stack:
            # After a failure, each watcher that is left would add an error of its own.
            stack.callback(lambda: [each.cancel() for each in watching])
            await asyncio.gather(*(start(id, CASES[number % len(CASES)]) for number, id in enumerate(ids)))
            await until(lambda: have_all_started(1))
            open_streams(60)
            await all_streams_move()
            early = list(watched)

            system.stop("first", signal.SIGKILL)
            system.stop("teller", signal.SIGKILL)
            system.start("teller")
            open_streams(10)
            await until(lambda: have_all_started(2))
            await all_streams_move()

            await asyncio.to_thread(serve, system, "first", addresses[0])
            system.stop("second", signal.SIGKILL)
            system.stop("leader", signal.SIGKILL)
            system.start("leader")
            open_streams(10)
            await all_streams_move()

            os.kill(broker := eventually(lambda: broker_pid(system)), signal.SIGKILL)
            open_streams(10)
            await until(lambda: broker_pid(system) not in (None, broker))
            await until((system.folder / ".muster/broker.url").exists)
            await asyncio.to_thread(serve, system, "second", addresses[1])
            await all_streams_move()

            system.write("enough", "")
            outputs = await asyncio.gather(*(direct.run(id).result(timeout=DEADLINE) for id in ids))
            open_streams(10)
            await asyncio.gather(*watching)

    assert not unwatched
    assert {id: watcher.text for id, watcher in watchers.items()} == dict(zip(ids, outputs, strict=True))
    assert all(watchers[id].drops for id in early), "these had text of the agent that was killed"
    return list(watchers.values())


def test_storing_500_tokens_a_second_costs_under_20_writes(system: System) -> None:
    with muster.Client(f"http://{system.address}", timeout=DEADLINE) as client:
        runs = [client.start("teller", {"case": "fast"}) for _ in range(3)]
        outputs = [run.result(timeout=DEADLINE) for run in runs]
        assert ["".join(run.tokens()) for run in runs] == [output["text"] for output in outputs]
    writes = asyncio.run(times_of_writes(system))
    tokens = min(output["tokens_a_second"] for output in outputs)
    mean = max((len(times) - 1) / (times[-1] - times[0]) for times in writes)
    busiest = max(map(busiest_second, writes))
    print(f"\n{tokens:.0f} tokens a second cost {mean:.1f} writes a second, and {busiest} in the busiest second")
    assert len(writes) == len(runs) and busiest < 20
