//! The work for one approval, one page or one turn does not grow with what else is there. `make bench` has the times.

use serde_json::{Value, json};

use super::{submit_all, system};
use crate::support::api::Api;
use crate::support::peer::{Identity, Peer};
use crate::support::{System, completed, each, eventually};

#[test]
fn approving_a_parked_child_costs_the_same_however_many_are_parked() {
    let system = system("");
    let (_replicas, peer, api) = (system.start(&["worker"]), Peer::new(&system), Api::serve(&system));
    let run = system.submit("children", (0..30).collect());
    let waits = system.watch(&run)["waiting"].clone();
    assert_eq!((each(&waits, "/item"), &waits[0]["step"]), ((0..30).collect(), &json!("each/a")));
    let approve = |item: usize| {
        api.post(&format!("waits/{}/approve", waits[item]["id"].as_str().unwrap()), json!({})).expect(200);
        eventually("the parent has parked again", || {
            (peer.stored("index.run.*")[0].content()["record"]["last_sequence"].as_u64()? > 0
                && peer.stored("inbox.>").is_empty())
            .then_some(())
        });
    };
    (0..10).for_each(approve);
    let reads = peer.count_reads("log", || (10..20).for_each(approve));
    (20..30).for_each(approve);

    assert_eq!(completed(system.watch(&run)), (0..30).collect::<Value>());
    assert!(peer.events(&run, "blocked").len() < 45, "{} `blocked` events", peer.events(&run, "blocked").len());
    // A replay of the parent's log alone would take more than thirty each time.
    assert!(reads < 10 * 40, "{reads} reads");
}

#[test]
fn children_that_are_parked_beside_a_live_branch_are_not_logged_again() {
    let both = "workflows.both.steps = [{ id = 'c', agent = 'signed', for_each = 'range(5) | list' }, \
                { id = 'live', agent = 'other', needs = [], input = { sleep_ms = 3000 } }]";
    let system = system(both);
    let (_replicas, peer) = (system.start(&["other"]), Peer::new(&system));
    let report = system.run("both", json!({}));
    assert_eq!(
        (&report["status"], peer.events(report["run_id"].as_str().unwrap(), "blocked").len()),
        (&json!("waiting"), 5)
    );
}

#[test]
fn waits_are_paged_from_an_index_that_follows_answers_and_cancels() {
    let system = system("");
    let (_replicas, peer, api) = (system.start(&["worker"]), Peer::new(&system), Api::serve(&system));
    let runs = submit_all(&system, "signed", (0..5).map(|n| json!(n)));
    peer.await_stored("wait.>", 5);
    let parent = system.run("children", json!(["x".repeat(20_000)]));
    peer.await_stored("inbox.>", 0);

    let (mut pages, mut route) = (Vec::new(), "waits?limit=4".to_owned());
    let reads = peer.count_reads("log", || {
        for _ in 0..2 {
            pages.push(api.get(&route).expect(200));
            route = format!("waits?limit=4&after={}", pages[0]["next"]);
        }
    });
    assert_eq!((reads, each(&json!(pages), "/total"), &pages[1]["next"]), (0, json!([6, 6]), &Value::Null));
    assert_eq!((pages[0]["waiting"].as_array().unwrap().len(), &pages[1]["waiting"][1]), (4, &parent["waiting"][0]));

    system.muster(&["runs", "approve", &runs[0]]).expect(0);
    system.muster(&["runs", "cancel", &runs[1]]).expect(0);
    system.muster(&["runs", "cancel", parent["run_id"].as_str().unwrap()]).expect(0);
    peer.await_stored("wait.>", 3);
    let mut left = each(&api.get("waits").expect(200)["waiting"], "/payload").as_array().unwrap().clone();
    left.sort_by_key(Value::as_u64);
    assert_eq!(left, [2, 3, 4]);
}

#[test]
fn a_turn_of_a_long_session_reads_only_its_end_and_a_copy_of_an_old_entry_changes_nothing() {
    let system = System::new("agents.set.exec = ['sh', '-c', 'cat > $MUSTER_STATE_FILE; echo 1']");
    let (_replicas, peer) = (system.start(&["set"]), Peer::new(&system));
    let turn = |changes: Value| {
        let input = json!({"session_state": changes}).to_string();
        system.muster(&["run", "set", "--input", &input, "--session", "s", "--json"]).json()["state"]["session_state"]
            .take()
    };
    let large = "x".repeat(20_000);
    turn(json!({"large": large, "n": 0}));
    (1..26).for_each(|n| drop(turn(json!({"n": n}))));
    let reads = peer.count_reads("session", || drop(turn(json!({"n": 26}))));
    assert!(reads < 14, "{reads} reads");

    peer.put("session.s", peer.stored("session.s").remove(3).payload);
    assert_eq!(turn(json!({})), json!({"large": large, "n": 26}));
    // As the first release wrote entries: twice for one run, and with nothing to tell a copy by.
    let old = json!({"format": 1, "record": {"seed": "old", "changes": {"value": {"states": {"session_state": {"n": "old"}}}}}});
    let old = Identity::of(&system, "leader").seal("record", "session.s", &old);
    peer.put("session.s", old.clone());
    assert_eq!(turn(json!({}))["n"], "old");
    turn(json!({"n": 27}));
    peer.put("session.s", old);
    assert_eq!(turn(json!({}))["n"], 27);

    peer.purge("session.s");
    assert_eq!(turn(json!({"new": 1})), json!({"new": 1}));
}
