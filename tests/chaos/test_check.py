"""The checker passes a sound record, and names each way of doctoring it."""

import unittest

from .check import STRAY_ENTRY, check, drop_stray_entries, takeovers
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
            starts=[Start(ATTEMPT, 7, 101, "front")],
            logs={("run", "run"): self.log},
            slots={ATTEMPT: [Result("m", 120)]},
        )

    def assert_caught(self, words):
        self.assertIn(words, "\n".join(check(self.evidence)))

    def start_again(self, at, *faults):
        self.evidence.starts[1:] = [Start(ATTEMPT, 8, at)]
        self.evidence.faults = [Fault(kind, "", pid, began, ended) for kind, pid, began, ended in faults]

    def stop(self, pid, at):
        """SIGTERM, with a drain of 2 s."""
        self.evidence.faults.append(Fault("stop", "", pid, at, at + 2.5, drain=2))

    def ask(self):
        """The step's output waits for an approval, which comes."""
        self.evidence.orders["run"].waits = 1
        self.evidence.answered.add("run:0")
        self.log[1].events[1:1] = [(120, "asked", {}), (120, "answered", {"wait": 0})]

    def test_a_sound_record(self):
        self.assertEqual(check(self.evidence), [])

    def test_a_call_that_is_made_twice(self):
        asked = (110, "requested", {"task": 0, "request": {"name": "charge", "subject": "s"}})
        self.log[0].events.append(asked)
        self.assertEqual(check(self.evidence), [])
        self.log[0].events.append(asked)
        self.assert_caught("has made `charge` 2 times")

    def test_a_sleep_that_ends_early(self):
        pause = {"kind": "sleep", "until": 110e6}
        self.log[0].events += [(105, "paused", pause), (110, "unpaused", {"pause": 0})]
        self.assertEqual(check(self.evidence), [])
        pause["until"] = 111e6
        self.assert_caught("1.000 s early")

    def test_a_signal_that_is_lost_or_taken_twice(self):
        self.evidence.orders["run"].signals = ["paid"]
        self.log[0].events.append((105, "signalled", {"name": "paid"}))
        self.assert_caught("has taken []")
        self.log[0].events.append((106, "signal_forwarded", {"signal": 0}))
        self.assertEqual(check(self.evidence), [])
        self.log[0].events.append((107, "signal_forwarded", {"signal": 0}))
        self.assert_caught("has taken ['paid', 'paid']")

    def test_an_undo_out_of_order(self):
        self.evidence.orders["run"].undone = [2, 1]
        self.log[0].events += [(110, "undoing", {"input": {"value": {"output": n}}}) for n in (2, 1)]
        self.assertEqual(check(self.evidence), [])
        self.evidence.orders["run"].undone = [1, 2]
        self.assert_caught("last first")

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

    def test_a_partition_excuses_a_stray_entry_but_not_an_owner_that_goes_on_from_it(self):
        self.log.append(Entry(5, 1, [(121, "claimed", {})]))
        drop_stray_entries(self.evidence)
        self.assert_caught("forks")
        self.evidence.faults = [Fault("partition", "", None, 110, 124)]
        drop_stray_entries(self.evidence)
        self.assertEqual(check(self.evidence), [])
        self.log += [Entry(5, 1, [(121, "claimed", {})]), Entry(6, 5, [(122, "acked", {})])]
        drop_stray_entries(self.evidence)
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

    def test_a_partition_excuses_a_second_result_only_until_the_node_has_rejoined(self):
        self.evidence.faults = [Fault("partition", "", None, 110, 124)]
        self.evidence.slots[ATTEMPT].append(Result("n", 125))
        self.assertEqual(check(self.evidence), [])
        self.evidence.slots[ATTEMPT][1] = Result("n", 150)
        self.assert_caught("has 2 results")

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

    def test_a_repeat_while_a_node_rejoins(self):
        self.start_again(110, ("partition", None, 80, 94))
        self.assertEqual(check(self.evidence), [])

    def test_a_repeat_for_no_cause(self):
        harmless = [
            ("outage", None, 102, 109),
            ("node loss", None, 102, 109),
            ("kill", 9, 104, 105),
            ("cut", 7, 80, 90),
            ("partition", None, 70, 84),
        ]
        for fault in harmless:
            self.start_again(110, fault)
            self.assert_caught("started again after 9.0 s")

    def test_a_repeat_after_an_orderly_hand_back(self):
        self.start_again(110)
        self.stop(7, 107)
        self.assertEqual(check(self.evidence), [])

    def test_a_stop_excuses_only_its_own_task_and_only_after_the_drain(self):
        for pid, at in [(8, 107), (9, 107), (7, 109), (7, 98), (7, 111)]:
            self.start_again(110, ("deploy", None, 90, 115))
            self.stop(pid, at)
            self.assert_caught("started again after 9.0 s")

    def test_a_task_that_ended_within_the_drain_is_not_handed_back(self):
        self.start_again(110)
        self.stop(7, 107)
        self.evidence.starts[0].ended = 108
        self.assert_caught("started again")

    def test_a_stop_excuses_one_repeat(self):
        self.start_again(110)
        self.stop(7, 107)
        self.evidence.starts.append(Start(ATTEMPT, 9, 112))
        self.assert_caught("started again after 2.0 s")

    def test_a_stop_excuses_no_start_after_the_result(self):
        self.start_again(126)
        self.stop(7, 119)
        self.assert_caught("after its result")

    def test_a_deleted_consumer_excuses_only_a_task_of_its_lane_that_had_just_begun(self):
        self.start_again(102)
        self.evidence.faults = [Fault("deleted consumer", "front~any", None, 101.5, 112)]
        self.assertEqual(check(self.evidence), [])
        for consumer, at in [("back~any", 102), ("leader~runs-0", 102), ("front~any", 110)]:
            self.start_again(at)
            self.evidence.faults = [Fault("deleted consumer", consumer, None, 101.5, 112)]
            self.assert_caught("started again")

    def test_an_attempt_that_is_blamed(self):
        self.log[1].events[:0] = [(110, "returned", {"task": 0, "message_id": "e"}), (111, "attempted", {"task": 0})]
        self.evidence.slots = {ATTEMPT: [Result("e", 110)], ("task", 2): [Result("m", 120)]}
        self.evidence.starts.append(Start(("task", 2), 7, 112))
        for code, breaches in [("agent_error", 0), ("timeout", 1), ("crash_loop", 1)]:
            self.log[1].events[0][2]["outcome"] = {"status": "failed", "error": {"code": code}}
            self.assertEqual([code in breach for breach in check(self.evidence)], [True] * breaches)

    def test_an_attempt_that_the_leader_times_out(self):
        self.log[1].events.insert(0, (110, "overdue", {"task": 0}))
        self.assert_caught("the leader has timed out")

    def test_a_timeout_that_finds_a_stored_result(self):
        self.log[1].events.insert(0, (121, "overdue", {"task": 0}))
        self.assertEqual(check(self.evidence), [])

    def test_an_approval(self):
        self.ask()
        self.evidence.rows[0] |= {"status": "waiting", "output": None}
        self.assertEqual(check(self.evidence), [])

    def test_a_client_that_was_told_of_a_wait_that_cannot_be(self):
        self.evidence.rows[0] |= {"status": "waiting", "output": None}
        self.assert_caught("told wrongly")

    def test_an_approval_that_is_skipped(self):
        self.evidence.orders["run"].waits = 1
        self.assert_caught("asked 0 times, not 1")

    def test_a_run_that_does_not_wait_for_its_answer(self):
        self.ask()
        del self.log[1].events[2]
        self.assert_caught("went on without its answer")

    def test_a_second_answer(self):
        self.ask()
        self.log[1].events.insert(3, (120, "answered", {"wait": 0}))
        self.assert_caught("answered when it was not open")

    def test_an_answer_that_nobody_gave(self):
        self.ask()
        self.evidence.answered.clear()
        self.assert_caught("nobody gave")

    def test_a_run_that_should_have_been_rejected(self):
        self.evidence.orders["run"].status = "failed"
        self.assert_caught("run is complete")

    def test_parking_and_waking_are_no_takeovers(self):
        self.log[1].events[:0] = [
            (110, "claimed", {"replica": "a"}),
            (110, "parked", {}),
            (111, "claimed", {"replica": "b"}),
            (111, "claimed", {"replica": "b"}),
            (112, "claimed", {"replica": "a"}),
        ]
        self.assertEqual((check(self.evidence), takeovers(self.evidence)), ([], 1))

    def test_an_option_that_is_lost(self):
        self.evidence.orders["run"].labels = {"batch": "b"}
        self.assert_caught("has the priority, labels and session")

    def test_a_delayed_run_that_begins_early(self):
        self.evidence.orders["run"].delay = 4
        self.assert_caught("has lost its delay")
        self.log[0].events[0][2]["start_at"] = 100e6
        self.assertEqual(check(self.evidence), [])
        self.log[0].events[0][2]["start_at"] = 101e6
        self.assert_caught("before its time")

    def test_text_that_is_cut_short_or_doubled(self):
        self.evidence.orders["run"].text = "ab"
        batches = self.evidence.texts["run"] = [(1, {"offset": 0, "text": "a"})]
        self.assert_caught("has streamed ['a']")
        batches += [(2, {"replaces": True, "offset": 0, "text": "a"}), (3, {"offset": 1, "text": "b"})]
        self.assertEqual(check(self.evidence), [])
        batches.append((4, {"offset": 1, "text": "b"}))
        self.assert_caught("a gap or an overlap")

    def test_a_replay_that_differs(self):
        self.evidence.cases = [{"run_id": "run", "findings": ["changed"]}]
        self.assert_caught("has found ['changed']")

    def test_a_pause_excuses_a_repeat_after_the_outage_that_follows_it(self):
        self.evidence.starts[0].at = 118
        self.start_again(118.1, ("pause", 7, 100, 107))
        self.assert_caught("started again")
        self.start_again(118.1, ("pause", 7, 100, 107), ("outage", None, 107, 115))
        self.assertEqual(check(self.evidence), [])
        self.start_again(118.1, ("pause", 7, 92, 99), ("outage", None, 99, 115))
        self.assert_caught("started again")

    def test_two_starts_just_after_a_suspension_are_of_two_slots(self):
        for second_at, slots in [(110.5, [1, 1, 2]), (111.5, [1, 2, 2])]:
            evidence = Evidence(
                starts=[Start(ATTEMPT, 7, 101), Start(ATTEMPT, 8, 110.3), Start(ATTEMPT, 8, second_at)],
                logs={("run", "run"): [self.log[0], Entry(2, 1, [(110.1, "resumed", {"task": 0})])]},
                slots={ATTEMPT: [Result("m", 110)]},
            )
            evidence.number_starts_by_slot()
            self.assertEqual([start.attempt[1] for start in evidence.starts], slots)

    def test_a_stray_entry_excuses_only_its_own_dead_letter(self):
        self.evidence.stray_entries = {5}
        self.evidence.dead_letters = [(121, STRAY_ENTRY, 5)]
        self.assertEqual(check(self.evidence), [])
        self.evidence.dead_letters.append((121, STRAY_ENTRY, 6))
        self.assert_caught("a dead letter: a copy")

    def test_a_dead_letter_that_is_no_late_copy(self):
        self.evidence.dead_letters = [(121, "run run had ended already", 1)]
        self.assert_caught("a dead letter: run run had ended already")
        self.ask()
        self.evidence.dead_letters.append((151, "run run is not known", 2))
        self.assertEqual(check(self.evidence), [])
        self.evidence.dead_letters.append((149, "run run is not known", 3))
        self.assert_caught("a dead letter: run run is not known")
