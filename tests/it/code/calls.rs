//! Each kind of operation, side by side, in loops and recursively.

use serde_json::{Value, json};

use super::{
    ALWAYS_SUSPEND, KINDS, NEVER_SUSPEND, RUST, await_status, await_suspension, call, calls_made, gated, gives, script,
    signal, started, status_of, with,
};
use crate::support::{assert_has, completed, each, eventually};

#[test]
fn every_operation_gives_its_result_whether_or_not_the_handler_is_replayed() {
    for (kind, limit) in KINDS.into_iter().flat_map(|kind| [(kind, NEVER_SUSPEND), (kind, ALWAYS_SUSPEND)]) {
        let (_all, system) = started(kind, limit);
        let steps = json!([
            gives("one", 1),
            {"all": [[gives("two", 2)], [{"sleep": "nap", "for": "20ms"}, gives("one", 1)]]},
            {"wait_for": "paid"},
            {"wait_for": "never", "timeout": "20ms"},
            {"ask": "late", "question": "Anyone?", "timeout": "20ms"},
            {"ask": "publish", "question": "Publish?", "show": {"draft": 1}},
        ]);
        let run = system.submit("code", script(steps));
        await_status(&system, &run, "one", "complete");
        signal(&system, &run, "paid", json!({"cents": 5}));
        await_status(&system, &run, "publish", "waiting");
        assert_eq!(system.show(&run)["waiting"][0]["payload"], json!({"draft": 1}));
        system.muster(&["runs", "answer", &run, "--input", "true"]).expect(0);
        let report = system.watch(&run);
        assert_eq!(status_of(&report, "one.2"), "complete", "{report:#}");
        assert_eq!(completed(report), json!([1, [[2], [null, 1]], {"cents": 5}, null, null, true]));
        assert_eq!(calls_made(&system), 3);
    }
}

#[test]
fn parents_give_way_to_children_of_the_same_agent() {
    for (kind, limit) in KINDS.into_iter().flat_map(|kind| [(kind, NEVER_SUSPEND), (kind, "")]) {
        let (_all, system) = started(kind, &format!("{limit}\nagents.code.concurrency = 1"));
        let recurse = |steps: Value| json!({"call": "down", "target": "code", "input": script(steps)});
        let pair = |steps: Value| json!([{"all": [[recurse(steps.clone())], [recurse(steps)]]}]);
        let output = completed(system.run("code", script(pair(pair(pair(json!([gives("leaf", 7)])))))));
        assert_eq!((output.to_string().matches('7').count(), calls_made(&system)), (8, 8));
    }
}

#[test]
fn more_waiting_parents_than_a_replica_keeps_are_suspended() {
    let (all, system) = started(RUST, &format!("{NEVER_SUSPEND}\nagents.code.concurrency = 1"));
    let parent = json!({"call": "parent", "target": "code", "input": script(json!([{"mark": "up"}, gated("go", 1)]))});
    let run = system.submit("code", script(json!([{"repeat": 80, "together": true, "do": [parent]}])));
    await_suspension(&all[1]);
    system.write("go", "");
    completed(system.watch(&run));
    assert_eq!(calls_made(&system), 80);
    assert!(system.ran("code", "up").len() > 80);
}

#[test]
fn two_branches_with_one_name_are_told_apart_by_input() {
    for kind in KINDS {
        let (_all, system) = started(kind, ALWAYS_SUSPEND);
        // The second branch asks first at first, and last in every replay.
        let branches = json!([[{"wait_for": "go"}, gives("read", "a")], [gives("read", "b")]]);
        let run = system.submit("code", script(json!([{"all": branches}, {"sleep": "replay", "for": "10ms"}])));
        await_status(&system, &run, "read", "complete");
        signal(&system, &run, "go", json!(0));
        assert_eq!(completed(system.watch(&run))[0], json!([[0, "a"], ["b"]]));
        assert_eq!(calls_made(&system), 2);
    }
}

#[test]
fn a_failure_is_recorded_like_a_result_and_is_permanent_if_it_is_not_caught() {
    for kind in KINDS {
        let (_all, system) = started(kind, ALWAYS_SUSPEND);
        let failing = call("buy", json!({"fail": true, "code": "out_of_stock"}));
        let outside = json!({"call": "sneak", "target": "other", "catch": true});
        let steps = json!([with(failing.clone(), "catch", true), outside, gives("then", 1)]);
        let output = completed(system.run("code", script(steps)));
        assert_eq!(output, json!([{"failed": "out_of_stock"}, {"failed": "refused"}, 1]));
        assert_eq!(calls_made(&system), 2);

        let report = system.run("code", script(json!([failing])));
        assert_eq!(report["status"], "failed");
        let own: Vec<_> = report["results"].as_array().unwrap().iter().filter(|r| r["agent"] == "code").collect();
        assert_eq!((own.len(), &own[0]["error"]["code"]), (1, &json!("out_of_stock")), "{report:#}");
    }
}

#[test]
fn another_attempt_joins_the_operations_of_the_first() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let steps = json!([gives("a", 1), {"fail_until": 2}, gives("a", 1)]);
        assert_eq!(completed(system.run("code", script(steps))), json!([1, null, 1]));
        assert_eq!(calls_made(&system), 2);
    }
}

#[test]
fn first_keeps_its_winner_and_cancels_the_rest() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let race =
            json!({"first": "race", "of": [gated("slow", 1), {"sleep": "long", "for": "1h"}, {"wait_for": "stop"}]});
        let run = system.submit("code", script(json!([race, {"wait_for": "end"}])));
        system.await_starts("echo", 1);
        signal(&system, &run, "stop", json!("now"));
        await_status(&system, &run, "slow", "cancelled");
        await_status(&system, &run, "long", "cancelled");
        system.write("slow", "");
        await_status(&system, &run, "code", "suspended");
        signal(&system, &run, "end", json!(0));
        assert_eq!(completed(system.watch(&run))[0], json!(["stop", "now"]));
    }
}

#[test]
fn what_is_open_when_the_handler_ends_is_cancelled_and_its_undo_stays_owed() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let branches = json!([[gated("open", 1)], [{"wait_for": "stop"}, {"fail": true}]]);
        let run = system.submit("code", script(json!([with(gives("charge", 5), "undo", "echo"), {"all": branches}])));
        system.await_starts("echo", 2);
        signal(&system, &run, "stop", json!(0));
        let report = system.watch(&run);
        let statuses = ["open", "undo:charge"].map(|step| status_of(&report, step));
        assert_eq!((&report["status"], statuses), (&json!("failed"), [json!("cancelled"), json!("complete")]));
    }
}

#[test]
fn a_bad_operation_is_refused_by_name_and_nothing_is_recorded() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let nap = json!({"sleep": "nap", "for": "1s"});
        for (step, words) in [
            (json!({"sleep": "nap", "for": "soon"}), ["\"nap\"", "`soon` is not a duration"]),
            (json!({"wait_for": "paid", "timeout": "-1s"}), ["\"paid\"", "`-1s` is not a duration"]),
            (json!({"ask": "what", "question": " "}), ["\"what\"", "question is empty"]),
            (gives("", 1), ["\"\"", "1 to 128 bytes"]),
            (json!({"first": "none", "of": []}), ["\"none\"", "1 to 16"]),
            (json!({"first": "outer", "of": [{"first": "inner", "of": [nap]}]}), ["\"outer\"", "inside another"]),
        ] {
            let report = system.run("code", script(json!([step])));
            assert_eq!(
                (each(&report["steps"], "/id"), &report["errors"][0]["code"]),
                (json!(["code"]), &json!("invalid_operation"))
            );
            assert_has(report["errors"][0]["message"].as_str().unwrap(), &words);
        }
    }
}

#[test]
fn large_values_and_more_requests_than_one_frame_holds_get_through() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let (large, inline) = ("x".repeat(600_000), "y".repeat(15_000));
        let many = json!({"repeat": 50, "together": true, "do": [gives("many", inline.clone())]});
        system.write(
            "script.json",
            json!([gives("large", large.clone()), many, {"sleep": "replay", "for": "1s"}]).to_string(),
        );
        let output = completed(system.run("code", script(json!("script.json"))));
        assert!(output[0] == large && output[1].as_array().unwrap().iter().all(|round| round[0] == inline));
        assert_eq!(calls_made(&system), 51);
    }
}

#[test]
fn a_long_loop_makes_each_call_once() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let steps = json!([{"repeat": 100, "do": [call("step", json!("$n"))]}, {"wait_for": "end"}]);
        let run = system.submit("code", script(steps));
        eventually("all calls are made", || (calls_made(&system) >= 100).then_some(()));
        await_status(&system, &run, "code", "suspended");
        signal(&system, &run, "end", json!(0));
        let output = completed(system.watch(&run));
        assert_eq!(each(&output[0], "/0/n"), (0..100).collect::<Value>());
        assert_eq!(calls_made(&system), 100);
    }
}
