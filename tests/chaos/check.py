"""The promises, as rules over the evidence of a trial. Each rule yields what breaks it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from .evidence import LOOK_TO_START, Attempt, Entry, Evidence, Fault, Start
from .workload import MODEL_AGENT, RETENTION

# A handler that returns this many seconds before its replica's drain runs out has its result stored.
END_TO_RESULT = 0.5
# A replica that was away needs up to this long to connect again and to send a heartbeat.
RETURN = 3.0
# A node needs up to this long to rejoin its cluster.
REJOIN = 15.0
# What the handler says whose failure is to be undone.
PLANNED_FAILURE = "asked to fail"
STRAY_ENTRY = "a copy of an earlier log entry, or one of an owner that was superseded"


def check(evidence: Evidence) -> list[str]:
    rules = [
        runs_end_right,
        logs_are_linear,
        one_result_per_step,
        one_answer_per_wait,
        no_operation_is_made_twice,
        no_timer_is_early,
        each_signal_is_taken_once,
        undo_goes_last_first,
        nothing_starts_when_done,
        repeats_have_a_cause,
        healthy_tasks_are_not_blamed,
        options_are_kept,
        text_is_streamed_whole,
        replays_find_no_change,
        only_late_copies_are_refused,
    ]
    return [f"{rule.__name__}: {breach}" for rule in rules for breach in rule(evidence)]


def drop_stray_entries(evidence: Evidence) -> None:
    """A node that was cut off may pass on the append of a superseded owner, which no reader follows. That owner must
    stop, so an entry that follows a stray one stays, and is a fork."""
    for log in evidence.logs.values():
        kept: list[Entry] = []
        for entry in log:
            at = entry.events[0][0]
            has_rival = any(earlier.previous == entry.previous for earlier in kept)
            if has_rival and _has_partition(evidence, at, at):
                evidence.stray_entries.add(entry.sequence)
            else:
                kept.append(entry)
        log[:] = kept


def runs_end_right(evidence: Evidence) -> Iterator[str]:
    for run, order in evidence.orders.items():
        log = evidence.logs.get((run, run))
        if not log:
            yield f"{run} is lost"
        elif not (ends := _bodies(log, "finished")):
            yield f"{run} is stuck"
        elif ends[0]["status"] != order.status:
            yield f"{run} is {ends[0]['status']}: {ends[0]['outcome'].get('error')}"
        elif order.status == "complete" and _value(evidence, ends[0]["outcome"]["output"]) != order.output:
            yield f"{run} has the wrong output"
    for row in evidence.rows:
        asked = evidence.orders.get(row["run_id"])
        # A batch does not stay for a person's answer.
        if asked and asked.waits and row["status"] == "waiting":
            continue
        if not asked or (row["status"], row["output"]) != (asked.status, asked.output):
            yield f"the client was told wrongly of {row['run_id']}: {row['status']}, {row['error']}"


def logs_are_linear(evidence: Evidence) -> Iterator[str]:
    for (_, run), log in evidence.logs.items():
        if [entry.previous for entry in log] != [0] + [entry.sequence for entry in log[:-1]]:
            yield f"the log of {run} forks or has a gap"
        names = [name for entry in log for _, name, _ in entry.events]
        if names[0] != "started" or names.count("started") > 1:
            yield f"{run} does not start exactly once"
        if "finished" in names[:-1]:
            yield f"the log of {run} goes on after its end"


def one_result_per_step(evidence: Evidence) -> Iterator[str]:
    for attempt, results in evidence.slots.items():
        # A node that was cut off may pass on a write that it has checked against its old copy. The first result counts.
        if not all(_has_partition(evidence, later.at, later.at) for later in results[1:]):
            yield f"the slot of {attempt} has {len(results)} results"
    started = {start.attempt for start in evidence.starts}
    nested = {run for root, run in evidence.logs if root != run}
    tasks = Counter[str]()
    for (root, run), log in evidence.logs.items():
        assigned = _bodies(log, "assigned")
        tasks[root] += sum(task["task_id"] not in nested for task in assigned)
        successes = Counter[str]()
        unrecorded = {task["task_id"] for task in assigned if task.get("agent") == MODEL_AGENT}
        for _, name, attempt, body in _attempt_events(log):
            if name != "returned":
                continue
            is_for_good = (body["outcome"].get("error") or {}).get("message") == PLANNED_FAILURE
            successes[attempt[0]] += body["outcome"]["status"] == "complete" or is_for_good
            if body["message_id"] not in [result.message_id for result in evidence.slots.get(attempt, [])[:1]]:
                yield f"{run} has logged a result of {attempt} that is not the one in its slot"
            if attempt not in started and attempt[0] not in nested and attempt[0] not in unrecorded:
                yield f"{run} has logged a result of {attempt}, which no agent started"
        if len({(task["at"]["step"], task["at"].get("item")) for task in assigned}) < len(assigned):
            yield f"a step of {run} has two tasks"
        for task in assigned if _bodies(log, "finished") else []:
            if successes[task["task_id"]] != 1:
                yield f"task {task['task_id']} of {run} has {successes[task['task_id']]} results"
    for run, order in evidence.orders.items():
        if _bodies(evidence.logs.get((run, run), []), "finished") and tasks[run] != order.tasks:
            yield f"{run} took {tasks[run]} tasks, not {order.tasks}"


def one_answer_per_wait(evidence: Evidence) -> Iterator[str]:
    """A log numbers its waits in the order in which it asks. No run that asks has a second branch of its own."""
    waits = Counter[str]()
    for (root, run), log in evidence.logs.items():
        asked, unanswered = 0, set[int]()
        for _, name, body in (event for entry in log for event in entry.events):
            if name == "asked":
                unanswered.add(asked)
                asked += 1
            elif name == "answered":
                if body["wait"] not in unanswered:
                    yield f"{run}:{body['wait']} was answered when it was not open"
                if f"{run}:{body['wait']}" not in evidence.answered:
                    yield f"{run}:{body['wait']} has an answer that nobody gave"
                unanswered.discard(body["wait"])
            elif name in ("assigned", "finished") and unanswered:
                yield f"{run} went on without its answer"
        waits[root] += asked
    for run, order in evidence.orders.items():
        if _bodies(evidence.logs.get((run, run), []), "finished") and waits[run] != order.waits:
            yield f"{run} asked {waits[run]} times, not {order.waits}"


def no_operation_is_made_twice(evidence: Evidence) -> Iterator[str]:
    """No handler of the workload asks for the same thing twice. The count of a run's tasks is checked above."""
    for (_, run), log in evidence.logs.items():
        requests = _bodies(log, "requested")
        asked = Counter((body["task"], body["request"]["name"], body["request"]["subject"]) for body in requests)
        yield from (f"{run} has made `{name}` {count} times" for (_, name, _), count in asked.items() if count > 1)


def no_timer_is_early(evidence: Evidence) -> Iterator[str]:
    """A log numbers its pauses in the order in which they begin."""
    for (_, run), log in evidence.logs.items():
        pauses = _bodies(log, "paused")
        for at, name, body in (event for entry in log for event in entry.events):
            pause = pauses[body["pause"]] if name == "unpaused" else None
            if pause and pause["kind"] == "sleep" and at < pause["until"] / 1e6:
                yield f"a sleep of {run} has ended {pause['until'] / 1e6 - at:.3f} s early"


def each_signal_is_taken_once(evidence: Evidence) -> Iterator[str]:
    for run, order in evidence.orders.items():
        log = evidence.logs.get((run, run), [])
        if not _bodies(log, "finished"):
            continue
        names = [signal["name"] for signal in _bodies(log, "signalled")]
        takers = _bodies(log, "unpaused") + _bodies(log, "signal_forwarded")
        taken = sorted(names[body["signal"]] for body in takers if "signal" in body)
        if not sorted(names) == taken == sorted(order.signals):
            yield f"{run} needs the signals {order.signals}, has logged {names} and has taken {taken}"


def undo_goes_last_first(evidence: Evidence) -> Iterator[str]:
    for run, order in evidence.orders.items():
        log = evidence.logs.get((run, run), [])
        undone = [_value(evidence, body["input"])["output"] for body in _bodies(log, "undoing")]
        if _bodies(log, "finished") and undone != order.undone:
            yield f"{run} has not undone its {len(order.undone)} pieces of work once each, last first"


def nothing_starts_when_done(evidence: Evidence) -> Iterator[str]:
    sent = _times_sent(evidence)
    for start in evidence.starts:
        if start.attempt not in sent:
            yield f"{start.attempt} was started, and no log has it"
            continue
        for result in evidence.slots.get(start.attempt, [])[:1]:
            if start.at <= result.at + LOOK_TO_START:
                continue
            # No protocol can stop a process that is frozen between its look at the slot and its start.
            frozen = any(
                fault.kind == "pause" and sent[start.attempt] < fault.began and start.at < fault.ended + LOOK_TO_START
                for fault in _faults_of(evidence, start.pid, result.at, result.at + LOOK_TO_START)
            )
            # A node that was cut off answers from its old copy of the slots until it learns of its successor.
            misled = any(
                fault.kind == "partition" and start.at < fault.ended + REJOIN
                for fault in _faults_of(evidence, None, result.at - REJOIN, result.at + LOOK_TO_START)
            )
            if not frozen and not misled:
                yield f"{start.attempt} started {start.at - result.at:.1f} s after its result was stored"


def repeats_have_a_cause(evidence: Evidence) -> Iterator[str]:
    """An attempt starts again only if a replica that held it was killed, paused or cut off, or has handed it back.
    A broker that has restarted, or lost a node, is no cause. A partition is one, since it cuts off the replicas of one
    node."""
    sent = _times_sent(evidence)
    for first, second in repeats(evidence):
        if was_handed_back(evidence, first, second) or _lost_its_lease_unseen(evidence, first, second):
            continue
        # The one that was away may be the second to start: it had the task in hand when it went.
        pids = [None] if first.pid == second.pid else [first.pid, second.pid, None]
        since = min(first.at - RETURN, max(_held_up_since(evidence, first.at), sent.get(first.attempt, math.inf)))
        causes = [fault for pid in pids for fault in _faults_of(evidence, pid, since, second.at)]
        was_harmed = any(fault.pid and fault.kind != "stop" for fault in causes)
        if not was_harmed and not _has_partition(evidence, first.at, second.at):
            around = ", ".join(fault.kind for fault in causes) or "no fault"
            yield f"{first.attempt} started again after {second.at - first.at:.1f} s, with {around} in between"


def _held_up_since(evidence: Evidence, at: float) -> float:
    """A replica that comes back to a broker that is down keeps a task in hand until the broker is back too. This gives
    the earliest time at which one that starts a task `at` may have come back."""
    since = at - RETURN
    for fault in sorted(evidence.faults, key=lambda fault: -fault.began):
        if fault.kind in ("restart", "outage") and fault.began < at and since - RETURN < fault.ended:
            since = min(since, fault.began - RETURN)
    return since


def was_handed_back(evidence: Evidence, first: Start, second: Start) -> bool:
    """Its replica was told to stop, and the task was still at work when the drain ran out."""
    for stop in _faults_of(evidence, first.pid, first.at, second.at):
        drained = stop.began + stop.drain
        was_at_work = first.ended is None or first.ended > drained - END_TO_RESULT
        if stop.kind == "stop" and was_at_work and second.at >= drained and second.pid != first.pid:
            return True
    return False


def _lost_its_lease_unseen(evidence: Evidence, first: Start, second: Start) -> bool:
    """A new consumer delivers its whole lane again, and a task that has just begun is in no heartbeat yet."""
    return any(
        (fault.kind, fault.victim) == ("deleted consumer", f"{first.agent}~any")
        and first.pid != second.pid
        and fault.began < second.at < first.at + RETURN
        for fault in _faults_of(evidence, None, first.at, second.at)
    )


def healthy_tasks_are_not_blamed(evidence: Evidence) -> Iterator[str]:
    """No task of the workload needs its whole timeout, and none kills its process."""
    for (_, run), log in evidence.logs.items():
        for at, name, attempt, body in _attempt_events(log):
            # A run that has long had no owner may reach a timeout before it reads a result, which then counts.
            if name == "overdue" and not any(result.at < at for result in evidence.slots.get(attempt, [])):
                yield f"the leader has timed out a task of {run}"
            code = (body["outcome"].get("error") or {}).get("code") if name == "returned" else None
            if code in ("timeout", "crash_loop"):
                yield f"{attempt} of {run} has failed with {code}"


def options_are_kept(evidence: Evidence) -> Iterator[str]:
    for run, order in evidence.orders.items():
        events = [event for entry in evidence.logs.get((run, run), []) for event in entry.events]
        for start in (body for _, name, body in events if name == "started"):
            logged = (start.get("priority", "normal"), start.get("labels", {}), start.get("session"))
            if logged != (order.priority, order.labels, order.session):
                yield f"{run} has the priority, labels and session {logged}"
            if order.delay and not start.get("start_at"):
                yield f"{run} has lost its delay"
            due = (start.get("start_at") or 0) / 1e6
            if any(name in ("assigned", "asked", "paused") and at < due for at, name, _ in events):
                yield f"{run} has begun before its time"


def text_is_streamed_whole(evidence: Evidence) -> Iterator[str]:
    """A replica that has lost its task may replace the text after the result, so only one state of it need be whole."""
    for run, order in evidence.orders.items():
        if order.text is None or not evidence.has_ended(run):
            continue
        states = [""]
        for _, batch in evidence.texts.get(run, []):
            before = "" if batch.get("replaces") else states[-1]
            if batch.get("offset", 0) != len(before):
                yield f"the text of {run} has a gap or an overlap"
            states.append(before + batch.get("text", ""))
        if order.text not in states or not all(order.text.startswith(state) for state in states):
            yield f"{run} has streamed {states[1:]}, not {order.text!r}"


def replays_find_no_change(evidence: Evidence) -> Iterator[str]:
    """No agent changes during a trial."""
    for case in evidence.cases:
        if case["findings"]:
            yield f"the replay of a task of {case['run_id']} has found {case['findings']}"


def only_late_copies_are_refused(evidence: Evidence) -> Iterator[str]:
    """A fault can make an answer or a signal arrive a second time, after its run has ended or even expired. Other
    rules see to it that each was taken once."""
    told = {wait.rpartition(":")[0] for wait in evidence.answered}
    told |= {run for run, order in evidence.orders.items() if order.signals}
    harmless_from = {}
    for root, run in evidence.logs:
        if run in told and evidence.has_ended(root):
            root_ended_at = evidence.logs[root, root][-1].events[-1][0]
            harmless_from[f"run {run} had ended already"] = evidence.logs[root, run][-1].events[-1][0]
            harmless_from[f"run {run} is not known"] = root_ended_at + RETENTION
    for at, detail, sequence in evidence.dead_letters:
        is_known_stray = detail == STRAY_ENTRY and sequence in evidence.stray_entries
        if not is_known_stray and at < harmless_from.get(detail, math.inf):
            yield f"a dead letter: {detail}"


def takeovers(evidence: Evidence) -> int:
    """The claims of a run that another replica owned. To wake a parked run is no takeover."""
    count = 0
    for log in evidence.logs.values():
        events = (event for entry in log for event in entry.events)
        owners = [
            body["replica"] if name == "claimed" else None for _, name, body in events if name in ("claimed", "parked")
        ]
        count += sum(bool(old and new and old != new) for old, new in pairwise(owners))
    return count


def repeats(evidence: Evidence) -> list[tuple[Start, Start]]:
    """Each start of an attempt that had been started before, with that earlier start."""
    by_attempt = defaultdict(list)
    for start in sorted(evidence.starts, key=lambda start: start.at):
        by_attempt[start.attempt].append(start)
    return [pair for starts in by_attempt.values() for pair in pairwise(starts)]


def late_starts(evidence: Evidence) -> int:
    """The starts that came after their result, those that the rules excuse included."""
    return sum(
        start.at > result.at for start in evidence.starts for result in evidence.slots.get(start.attempt, [])[:1]
    )


def _has_partition(evidence: Evidence, since: float, until: float) -> bool:
    """Whether a node was cut off, or had yet to rejoin, at some time in between."""
    return any(fault.kind == "partition" for fault in _faults_of(evidence, None, since - REJOIN, until))


def _times_sent(evidence: Evidence) -> dict[Attempt, float]:
    return {
        attempt: at
        for log in evidence.logs.values()
        for at, name, attempt, _ in _attempt_events(log)
        if name not in ("overdue", "returned")
    }


def _faults_of(evidence: Evidence, pid: int | None, since: float, until: float) -> list[Fault]:
    return [fault for fault in evidence.faults if fault.pid == pid and fault.began <= until and since <= fault.ended]


def _bodies(log: list[Entry], wanted: str) -> list[Any]:
    return [body for entry in log for _, name, body in entry.events if name == wanted]


def _attempt_events(log: list[Entry]) -> Iterator[tuple[float, str, Attempt, Any]]:
    """The events that begin or end an attempt. A log numbers its tasks in the order in which it assigns them."""
    tasks: list[Attempt] = []
    for at, name, body in (event for entry in log for event in entry.events):
        if name == "assigned":
            tasks.append((body["task_id"], 1))
            yield at, name, tasks[-1], body
        elif name in ("attempted", "resumed", "overdue", "returned"):
            task, number = tasks[body["task"]]
            tasks[body["task"]] = (task, number + (name in ("attempted", "resumed")))
            yield at, name, tasks[body["task"]], body


def _value(evidence: Evidence, payload: Any) -> Any:
    return evidence.blobs.get(payload["blob"]["digest"]) if "blob" in payload else payload["value"]
