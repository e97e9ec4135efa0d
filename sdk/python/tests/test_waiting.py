"""When a worker says `waiting`, and how it unwinds on a suspension. The test is the host, and this file the agent."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from test_process import START, Host

import muster

# Long enough for a wrong `waiting` line to come first. No test fails if the machine is slow.
MOMENT = 0.04
CASES: dict[str, Callable[[Any], Any]] = {}
WAITING: list[str] = []
WORKING: list[str] = []
SHARED_LOCK = asyncio.Lock()
SHARED_POOL = ThreadPoolExecutor(2)
KEPT: list[Any] = []


def case(function: Any) -> Any:
    CASES[function.__name__] = function
    return function


def waits(function: Any) -> Any:
    """The handler comes to a point where all its branches wait, with no answer from the host."""
    WAITING.append(function.__name__)
    return case(function)


def works(function: Any) -> Any:
    """One branch sleeps while another works, and reports progress when that work is done."""
    WORKING.append(function.__name__)
    return case(function)


def nap(task: Any, name: str = "nap") -> Any:
    return task.sleep(name, "1h")


def toil(task: Any) -> None:
    time.sleep(MOMENT)
    task.progress(1)


@waits
async def async_alone(task):
    await nap(task)


@waits
async def async_nested_gather(task):
    await asyncio.gather(nap(task), asyncio.gather(nap(task, "a"), async_alone(task)), asyncio.sleep(0))


@waits
async def async_task_made_before_the_first_operation(task):
    child = asyncio.create_task(async_alone(task))
    await asyncio.sleep(0)
    await child


@waits
async def async_wait(task):
    await asyncio.wait([asyncio.create_task(nap(task, name)) for name in "ab"])


@waits
async def async_as_completed(task):
    for each in asyncio.as_completed([nap(task, name) for name in "ab"]):
        await each


@waits
async def async_shield(task):
    await asyncio.shield(nap(task))


@waits
async def async_first(task):
    await task.first("race", nap(task), task.wait_for("go"))


@waits
async def async_all(task):
    await task.all(nap(task, "a"), nap(task, "b"))


if sys.version_info >= (3, 11):

    @waits
    async def async_task_group(task):
        async with asyncio.TaskGroup() as group:
            group.create_task(nap(task))
            group.create_task(async_alone(task))


@waits
async def async_semaphore_and_lock(task):
    async def guarded(guard):
        @contextlib.asynccontextmanager
        async def held() -> AsyncIterator[None]:
            async with guard:
                yield

        async with held():
            await nap(task)

    await asyncio.gather(*map(guarded, 3 * [asyncio.BoundedSemaphore(2), asyncio.Lock(), asyncio.Condition()]))


@waits
async def async_queue_and_event(task):
    queue, event = asyncio.Queue(), asyncio.Event()

    async def consume():
        while True:
            await nap(task, await queue.get())
            queue.task_done()
            event.set()

    queue.put_nowait("a")
    KEPT.extend(asyncio.create_task(consume()) for _ in range(3))
    await asyncio.gather(queue.join(), event.wait())


@waits
async def async_background_task_outside_the_job(task):
    KEPT.append(contextvars.Context().run(asyncio.create_task, asyncio.sleep(3600)))
    await nap(task)


async def beside_a_nap(task, work):
    async def then_report():
        await work
        task.progress(1)

    await asyncio.gather(nap(task), then_report())


@works
async def async_asyncio_sleep(task):
    await beside_a_nap(task, asyncio.sleep(MOMENT))


@works
async def async_yielding(task):
    async def spin():
        for _ in range(200):
            await asyncio.sleep(0)

    await beside_a_nap(task, spin())


@works
async def async_to_thread(task):
    await beside_a_nap(task, asyncio.to_thread(time.sleep, MOMENT))


@works
async def async_executor_inside_gather(task):
    await asyncio.gather(nap(task), asyncio.get_running_loop().run_in_executor(None, toil, task))


@works
async def async_executor_inside_as_completed(task):
    for each in asyncio.as_completed([nap(task), asyncio.get_running_loop().run_in_executor(None, toil, task)]):
        await each


def write_later(end: socket.socket) -> None:
    def write() -> None:
        with end:
            time.sleep(MOMENT)
            end.send(b"x")

    contextvars.Context().run(threading.Thread(target=write).start)


@works
async def async_socket(task):
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    write_later(theirs)
    with contextlib.closing(writer):
        await beside_a_nap(task, reader.read(1))


@works
async def async_event_that_a_socket_sets(task):
    loop, event, (ours, theirs) = asyncio.get_running_loop(), asyncio.Event(), socket.socketpair()
    loop.add_reader(ours, lambda: (event.set(), loop.remove_reader(ours), ours.close()))
    write_later(theirs)
    await beside_a_nap(task, event.wait())


def outside_the_job(callback: Callable[[], object]) -> None:
    asyncio.get_running_loop().call_later(MOMENT, callback, context=contextvars.Context())


@works
async def async_event_of_a_library(task):
    event = eval("make()", {"__name__": "http2", "__file__": "/lib/site-packages/http2.py", "make": asyncio.Event})
    outside_the_job(event.set)
    await beside_a_nap(task, event.wait())


@works
async def async_lock_that_another_job_holds(task):
    await SHARED_LOCK.acquire()
    outside_the_job(SHARED_LOCK.release)
    await beside_a_nap(task, SHARED_LOCK.acquire())


@works
async def async_queue_that_a_thread_fills(task):
    loop, queue = asyncio.get_running_loop(), asyncio.Queue()
    threading.Thread(target=lambda: (time.sleep(MOMENT), loop.call_soon_threadsafe(queue.put_nowait, 1))).start()
    await beside_a_nap(task, queue.get())


@works
async def async_timer(task):
    asyncio.get_running_loop().call_later(MOMENT, task.progress, 1)
    await nap(task)


@works
async def async_wait_for(task):
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(nap(task, "abandoned"), MOMENT)
    task.progress(1)
    await nap(task)


@works
async def async_task_that_nobody_awaits(task):
    KEPT.append(asyncio.create_task(asyncio.to_thread(toil, task)))
    await nap(task)


@works
async def async_end_of_a_task_on_its_way_to_the_handler(task):
    sleeping = asyncio.create_task(nap(task))
    await asyncio.gather(asyncio.gather(asyncio.gather(asyncio.sleep(MOMENT))))
    task.progress(1)
    await sleeping


@works
async def async_once(task):
    await beside_a_nap(task, task.once("work", lambda: asyncio.sleep(MOMENT)))


@waits
def blocking_alone(task):
    nap(task)


@waits
def blocking_all(task):
    task.all(nap(task.later), lambda: nap(task, "b"))


@waits
def blocking_first(task):
    task.first("race", lambda: nap(task), task.later.wait_for("go"))


@waits
def blocking_pool_with_a_queue(task):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: nap(task, name), "abcd"))


@waits
def blocking_pool_that_shuts_down(task):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(nap, task), pool.submit(int), pool.submit(nap, task)]
    [each.result() for each in futures]


@waits
def blocking_as_completed_on_a_shared_pool(task):
    for each in concurrent.futures.as_completed([SHARED_POOL.submit(nap, task, name) for name in "abc"]):
        each.result()


@waits
def blocking_wait_on_nested_pools(task):
    done, _ = concurrent.futures.wait([SHARED_POOL.submit(blocking_pool_with_a_queue, task)])
    done.pop().result()


@waits
def blocking_thread(task):
    threading.Thread(target=nap, args=[task, "a"]).start()
    nap(task)


@works
def blocking_pool_beside_the_handler(task):
    SHARED_POOL.submit(toil, task)
    nap(task)


@works
def blocking_handler_beside_a_pool(task):
    sleeping = SHARED_POOL.submit(nap, task)
    toil(task)
    sleeping.result()


@works
def blocking_result_with_a_timeout(task):
    sleeping = SHARED_POOL.submit(nap, task)
    concurrent.futures.wait([sleeping], timeout=MOMENT)
    task.progress(1)
    sleeping.result()


@works
def blocking_submission_behind_another_jobs(task):
    with ThreadPoolExecutor(1) as pool:
        contextvars.Context().run(pool.submit, time.sleep, MOMENT)
        pool.submit(task.progress, 1)
        nap(task)


@works
def blocking_timer_thread(task):
    threading.Timer(MOMENT, task.progress, [1]).start()
    nap(task)


@works
def blocking_once(task):
    SHARED_POOL.submit(lambda: (task.once("work", lambda: time.sleep(MOMENT)), task.progress(1)))
    nap(task)


@case
async def async_many(task):
    return sum(await asyncio.gather(*(task.call(f"call-{n}", "echo", n) for n in range(2000))))


@case
def blocking_many(task):
    return sum(task.all(*(task.later.call(f"call-{n}", "echo", n) for n in range(2000))))


@case
async def async_woken_from_outside(task):
    event = asyncio.Event()
    KEPT.append(event)
    await asyncio.gather(nap(task), after(event))


async def after(event):
    await event.wait()
    await asyncio.sleep(MOMENT)


@case
async def async_wake(task):
    KEPT.pop().set()


@case
async def async_unwinding(task):
    KEPT.append(asyncio.create_task(asyncio.Event().wait()))
    asyncio.create_task(task.call("fails", "echo", 1))
    asyncio.gather(nap(task, "left"), nap(task, "behind"))
    try:
        await nap(task)
    except Exception:
        return "swallowed"
    finally:
        task.emit("goodbye")
        task.progress(note=str(task.is_suspended))
        await task.call("undo", "echo", 1)


@case
def blocking_unwinding(task):
    SHARED_POOL.submit(task.call, "fails", "echo", 1)
    try:
        nap(task)
    except Exception:
        return "swallowed"
    finally:
        task.emit("goodbye")
        task.progress(note=str(task.is_suspended))
        task.call("undo", "echo", 1)


@case
async def async_without_operations(task):
    KEPT.append(asyncio.create_task(asyncio.Event().wait()))


@case
async def async_is_the_kept_task_cancelled(task):
    await asyncio.sleep(0)
    return KEPT[-1].cancelled()


@case
async def async_reporting(task):
    async def work():
        await asyncio.to_thread(task.record_usage, input_tokens=1, cost=0.5)

    task.emit("before")
    await task.once("work", work)
    task.emit("after")


@case
def blocking_reporting(task):
    task.emit("before")
    task.once("work", lambda: SHARED_POOL.submit(task.record_usage, input_tokens=1, cost=0.5).result())
    task.emit("after")


class Large:
    pass


@case
async def async_holding(task):
    large = Large()
    KEPT.append(weakref.ref(large))
    gc.disable()
    await asyncio.gather(nap(task), async_alone(task))


@case
def blocking_holding(task):
    large = Large()
    KEPT.append(weakref.ref(large))
    gc.disable()
    nap(task)


@case
def blocking_is_freed(task):
    is_freed = KEPT[-1]() is None
    gc.enable()
    return is_freed


@case
async def async_is_freed(task):
    await asyncio.sleep(MOMENT)
    return blocking_is_freed(task)


class Worker(Host):
    log: Path
    id = 0

    def start(self, name: str) -> None:
        self.id += 1
        self.open: dict[int, Any] = {}
        self.send(type="task", id=self.id, input=name, **START)

    def next(self) -> Any:
        """The next line that is not a call. It answers checkpoints, and fails a call named `fails`."""
        while (line := self.read())["type"] == "call":
            if line["method"] in ("checkpoint", "keep"):
                self.answer(line["call"], value={"value": None} if line["method"] == "keep" else None)
            elif line["params"]["name"] == "fails":
                error = {"class": "permanent", "code": "no", "message": "no", "operation": "fails"}
                self.answer(line["call"], error=error)
            else:
                self.open[line["call"]] = line
        return line

    def answer(self, call: int, **answer: Any) -> None:
        self.open.pop(call, None)
        self.send(type="answer", id=self.id, call=call, **answer)

    def until_waiting(self) -> Any:
        """Skips any line that names an answered call, as a host does."""
        while (line := self.next())["type"] == "waiting" and not {*line["calls"]} <= self.open.keys():
            pass
        return line

    def suspend(self) -> list[Any]:
        self.send(type="cancel", id=self.id, suspend=True)
        lines = [self.read()]
        while lines[-1]["type"] not in ("result", "failure"):
            lines.append(self.read())
        return lines

    def output_of(self, name: str) -> Any:
        self.start(name)
        return self.next()["output"]


@pytest.fixture(scope="module")
def workers(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, Worker]]:
    env, pipe, made = os.environ | {"MUSTER_WORKER": "1"}, subprocess.PIPE, {}
    with contextlib.ExitStack() as stack:
        for kind in ("async", "blocking"):
            log = tmp_path_factory.mktemp(kind) / "log"
            process = subprocess.Popen(
                [sys.executable, __file__, kind],
                env=env,
                stdin=pipe,
                stdout=pipe,
                stderr=stack.enter_context(log.open("w")),
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            # A line that never comes would otherwise hang the test.
            deadline = threading.Timer(120, process.kill)
            deadline.start()
            stack.callback(deadline.cancel)
            made[kind] = Worker(process)
            made[kind].log = log
            assert (process.stdout.readline(), made[kind].read()["type"]) == ("\n", "ready")
        yield made


@pytest.fixture
def worker(workers: dict[str, Worker], name: str) -> Iterator[Worker]:
    worker = workers[name.partition("_")[0]]
    worker.start(name)
    yield worker
    assert worker.log.read_text() == ""


def both(name: str) -> Any:
    return pytest.mark.parametrize("name", [f"async_{name}", f"blocking_{name}"])


@pytest.mark.parametrize("name", WAITING)
def test_a_job_whose_branches_all_wait_says_so_and_can_be_suspended(worker: Worker) -> None:
    line = worker.next()
    assert (line["type"], set(line["calls"])) == ("waiting", set(worker.open))
    assert [line["code"] for line in worker.suspend()] == ["cancelled"]


@pytest.mark.parametrize("name", WAITING)
def test_it_says_so_again_after_each_answer(worker: Worker) -> None:
    while (line := worker.until_waiting())["type"] == "waiting":
        call = line["calls"][0]
        won = {"index": 0, "name": "nap", "result": {"value": None}}
        worker.answer(call, value=won if worker.open[call]["method"] == "first" else {"value": None})
    assert line["type"] == "result"


@pytest.mark.parametrize("name", WORKING)
def test_it_says_so_only_once_the_last_working_branch_has_ended(worker: Worker) -> None:
    assert worker.next()["type"] == "progress"
    line = worker.next()
    assert [worker.open[call]["params"]["name"] for call in line["calls"]] == ["nap"]
    # A worker says so again after any answer, and may take note of a checkpoint's answer after its branch has ended.
    assert [later["code"] for later in worker.suspend() if later != line] == ["cancelled"]


@pytest.mark.parametrize("name", ["async_woken_from_outside"])
def test_a_branch_that_wakes_without_an_answer_withdraws_the_line(worker: Worker) -> None:
    calls = worker.next()["calls"]
    worker.send(type="task", id=0, input="async_wake", **START)
    lines = [worker.read() for _ in range(3)]
    assert [line["calls"] for line in lines if line["id"] == worker.id] == [[], calls]
    worker.suspend()


@both("many")
def test_thousands_of_calls_side_by_side_all_end(worker: Worker) -> None:
    assert len(worker.next()["calls"]) == 2000

    def answer_all() -> None:
        for call, line in list(worker.open.items()):
            worker.answer(call, value={"value": line["params"]["input"]})

    with ThreadPoolExecutor(1) as pool:
        pool.submit(answer_all)
        while (line := worker.read())["type"] == "waiting":
            pass
    assert line["output"] == sum(range(2000))


@both("unwinding")
def test_a_suspension_is_no_exception_and_refuses_operations_while_it_unwinds(worker: Worker) -> None:
    assert worker.until_waiting()["type"] == "waiting"
    progress, failure = worker.suspend()
    assert (progress["note"], failure["code"]) == ("True", "cancelled")


@pytest.mark.parametrize("name", ["async_unwinding"])
def test_tasks_that_are_left_behind_are_cancelled_only_if_there_were_operations(worker: Worker) -> None:
    worker.until_waiting()
    worker.suspend()
    assert worker.output_of("async_is_the_kept_task_cancelled") is True
    worker.output_of("async_without_operations")
    assert worker.output_of("async_is_the_kept_task_cancelled") is False


@both("holding")
def test_a_suspended_handler_gives_up_its_memory_without_the_cycle_collector(worker: Worker, name: str) -> None:
    worker.until_waiting()
    worker.suspend()
    assert worker.output_of(name.replace("holding", "is_freed")) is True


@both("reporting")
def test_what_is_reported_inside_once_is_marked(worker: Worker) -> None:
    lines = [{key: value for key, value in worker.next().items() if key != "id"} for _ in range(4)]
    assert lines[:3] == [
        {"type": "emit", "text": "before", "within": []},
        {"type": "usage", "input_tokens": 1, "output_tokens": 0, "cost": 0.5, "within": ["work"]},
        {"type": "emit", "text": "after", "within": []},
    ]


def test_a_garbage_collection_during_a_look_at_the_threads_is_no_deadlock() -> None:
    script = """if True:
        import gc, threading
        from muster._thread_branches import current_frames
        def look(depth):
            return look(depth - 1) if depth else current_frames()
        gc.set_threshold(3)
        for number in range(20_000):
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            padding = [[] for _ in range(number % 5)]
            look(number % 3)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


async def serve_async(task: muster.AsyncTask[str]) -> Any:
    return await CASES[task.input](task)


def serve_blocking(task: muster.Task[str]) -> Any:
    return CASES[task.input](task)


if __name__ == "__main__":
    muster.agent(serve_async if sys.argv[1] == "async" else serve_blocking).serve()
