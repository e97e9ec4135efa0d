"""The checker passes a sound record, and names each way of doctoring it."""

import unittest

from .check import check
from .evidence import Entry, Evidence, Fault, Result, Start
from .workload import Order

ATTEMPT = ("task", 1)


class Check(unittest.TestCase):
    def setUp(self):
        """One run of one step. Process 7 starts it at second 101, and stores its result at 120."""
        self.returned = {"task": 0, "message_id": "m", "outcome": {"status": "complete"}}
        self.finished = {"status": "complete", "outcome": {"output": {"value": 5}}}
        self.log = [
            Entry(1, 0, [(100, "started", {}), (100, "assigned", {"task_id": "task", "at": {"step": 0}})]),
            Entry(4, 1, [(120, "returned", self.returned), (120, "finished", self.finished)]),
        ]
        self.evidence = Evidence(
            orders={"run": Order("front", 5, 5, 1)},
            rows=[{"run_id": "run", "status": "complete", "output": 5, "error": None}],
            starts=[Start(ATTEMPT, 7, 101)],
            logs={("run", "run"): self.log},
            slots={ATTEMPT: [Result("m", 120)]},
        )

    def assert_caught(self, words):
        self.assertIn(words, "\n".join(check(self.evidence)))

    def start_again(self, at, *faults):
        self.evidence.starts[1:] = [Start(ATTEMPT, 8, at)]
        self.evidence.faults = [Fault(kind, "", pid, began, ended) for kind, pid, began, ended in faults]

    def test_a_sound_record(self):
        self.assertEqual(check(self.evidence), [])

    def test_a_lost_run(self):
        self.evidence.logs.clear()
        self.assert_caught("run is lost")

    def test_a_stuck_run(self):
        self.log.pop()
        self.assert_caught("run is stuck")

    def test_a_failed_run(self):
        self.finished["status"] = "failed"
        self.assert_caught("run is failed")

    def test_a_wrong_output(self):
        self.finished["outcome"]["output"]["value"] = 6
        self.assert_caught("wrong output")

    def test_an_output_whose_chunks_are_gone(self):
        self.finished["outcome"]["output"] = {"blob": {"digest": "d"}}
        self.assert_caught("wrong output")

    def test_a_client_that_was_told_otherwise(self):
        self.evidence.rows[0]["output"] = 6
        self.assert_caught("told wrongly")

    def test_a_fork(self):
        self.log.insert(1, Entry(2, 1, [(110, "claimed", {})]))
        self.assert_caught("forks")

    def test_a_second_beginning(self):
        self.log[1].events.insert(0, (110, "started", {}))
        self.assert_caught("does not start exactly once")

    def test_an_entry_after_the_end(self):
        self.log.append(Entry(5, 4, [(130, "claimed", {})]))
        self.assert_caught("goes on after its end")

    def test_two_results_in_a_slot(self):
        self.evidence.slots[ATTEMPT].append(Result("n", 121))
        self.assert_caught("the slot of ('task', 1) has 2 results")

    def test_a_result_that_is_logged_twice(self):
        self.log[1].events.insert(0, (120, "returned", self.returned))
        self.assert_caught("task task of run has 2 results")

    def test_a_result_that_is_not_the_slots(self):
        self.returned["message_id"] = "n"
        self.assert_caught("not the one in its slot")

    def test_a_result_that_nobody_worked_for(self):
        self.evidence.starts.clear()
        self.assert_caught("no agent started")

    def test_a_step_that_is_assigned_again(self):
        self.log[0].events.append((100, "assigned", {"task_id": "other", "at": {"step": 0}}))
        self.assert_caught("has two tasks")
        self.assert_caught("took 2 tasks, not 1")

    def test_a_start_that_no_log_asked_for(self):
        self.evidence.starts.append(Start(("task", 2), 7, 105))
        self.assert_caught("no log has it")

    def test_a_start_after_the_result_whoever_was_killed(self):
        self.start_again(126, ("kill", 7, 120.5, 121))
        self.assert_caught("started 6.0 s after its result")

    def test_only_a_replica_that_was_frozen_with_the_task_in_hand_may_start_late(self):
        self.start_again(126, ("pause", 8, 100.5, 126))
        self.assertEqual(check(self.evidence), [])
        for began, ended in [(99, 126), (122, 126), (100.5, 121)]:
            self.start_again(126, ("pause", 8, began, ended))
            self.assert_caught("after its result")

    def test_a_partition_excuses_a_late_start_only_until_the_node_has_rejoined(self):
        self.start_again(126, ("partition", None, 110, 124))
        self.assertEqual(check(self.evidence), [])
        self.start_again(150, ("partition", None, 110, 124))
        self.assert_caught("after its result")

    def test_a_repeat_after_its_holder_was_harmed(self):
        for kind in ["kill", "pause", "cut"]:
            self.start_again(110, (kind, 7, 104, 109))
            self.assertEqual(check(self.evidence), [])

    def test_a_repeat_for_no_cause(self):
        harmless = [
            ("outage", None, 102, 109),
            ("node loss", None, 102, 109),
            ("kill", 9, 104, 105),
            ("cut", 7, 80, 90),
        ]
        for fault in harmless:
            self.start_again(110, fault)
            self.assert_caught("started again after 9.0 s")
