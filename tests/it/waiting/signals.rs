//! Signals: to nested runs, to runs that have not begun or have ended, too many, and wrong ones.

use std::time::Duration;

use muster::Request;
use serde_json::{Value, json};

use super::{await_entries, ended, side_by_side, signal, sleep_until, system, time};
use crate::operation::submit_all;
use crate::support::api::Api;
use crate::support::peer::Peer;
use crate::support::{Process, assert_has, completed, each, eventually};

#[test]
fn each_signal_to_the_root_reaches_one_nested_run() {
    let system = system(
        "workflows.inner.steps = [{ id = 'wait', wait_for = 'go' }]
        workflows.middle.steps = [{ id = 'inner', agent = 'inner' }]
        workflows.flow.steps = [{ id = 'each', agent = 'middle', for_each = '[1, 2, 3]' }]",
    );
    let _leader = system.leader();
    let run = system.submit("flow", json!({}));
    signal(&system, &run, "go", json!(1)).expect(0);
    eventually("the early signal is taken", || (system.show(&run)["steps"][0]["items_done"] == 1).then_some(()));
    assert_eq!(
        each(&await_entries(&system, &run, "suspended", 2), "/step"),
        json!(["each/inner/wait", "each/inner/wait"])
    );
    signal(&system, &run, "go", json!(2)).expect(0);
    signal(&system, &run, "go", json!(3)).expect(0);
    let mut taken = completed(ended(&system, &run)).as_array().unwrap().clone();
    taken.sort_by_key(Value::as_u64);
    assert_eq!(taken, [1, 2, 3]);
}

#[test]
fn a_signal_that_races_the_timeout_of_a_nested_run_is_neither_lost_nor_taken_twice() {
    let system = system(
        "workflows.inner.steps = [{ id = 'wait', wait_for = 'go', timeout = '3s' }]
        workflows.flow.steps = [
          { id = 'inner', agent = 'inner' },
          { id = 'later', wait_for = 'go' },
        ]
        workflows.flow.output = ['{{ steps.inner.output }}', '{{ steps.later.output }}']",
    );
    let _leaders = [system.leader(), system.leader()];
    side_by_side(&system, 16, async |client, number| {
        let watch = client.submit(Request::new("flow", json!({}))).await.unwrap();
        let run = watch.run_id().to_owned();
        let until = loop {
            match client.report(&run).await.unwrap().suspended.first() {
                Some(entry) => break entry.until.clone(),
                None => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        };
        if let Some(until) = until {
            sleep_until(time(&json!(until)) - Duration::from_millis(150) + Duration::from_millis(number * 15)).await;
        }
        client.signal(&run, "go", 1, None).await.unwrap();
        // The second signal is sent only if the nested run has taken the first. Otherwise that one must come back.
        let inner = loop {
            match client.report(&run).await.unwrap().results.first() {
                Some(result) => break result.output.clone(),
                None => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        };
        let expected = if inner.is_null() { json!([null, 1]) } else { json!([1, 2]) };
        if !inner.is_null() {
            client.signal(&run, "go", 2, None).await.unwrap();
        }
        assert_eq!(watch.finish().await.unwrap().output, expected);
    });
}

#[test]
fn a_signal_is_kept_for_a_pending_run_and_refused_by_one_that_has_ended() {
    let system = system(
        "leader.concurrency = 1
        workflows.flow.steps = [{ id = 'work', agent = 'echo' }, { id = 'wait', wait_for = 'go' }]",
    );
    let (_replicas, peer) = (system.start(&["echo"]), Peer::new(&system));
    system.submit("flow", json!({"wait_for": "room"}));
    system.await_starts("echo", 1);
    let run = system.submit("flow", json!({}));
    assert_eq!(system.show(&run)["status"], "pending");
    let before = peer.stored("inbox.leader.control").len();
    let mut sender = system.spawn(&["runs", "signal", &run, "go", "--input", "7"]);
    eventually("the signal is stored", || {
        (peer.stored("inbox.leader.control").len() > before || !sender.is_running()).then_some(())
    });
    system.write("room", "");
    sender.finish().expect(0);
    assert_eq!(completed(ended(&system, &run)), 7);

    assert_has(&signal(&system, &run, "go", json!(8)).expect(2).stderr, &[&run, "ended"]);
    assert_has(&signal(&system, "nobody", "go", json!(8)).expect(2).stderr, &["there is no run"]);
}

#[test]
fn more_unread_signals_than_the_limit_are_refused_and_those_before_are_kept() {
    let system = system(
        "limits.signals = 2
        workflows.flow.steps = [
          { id = 'start', wait_for = 'start' },
          { id = 'notes', wait_for = 'note', for_each = '[1, 2, 3]', max_parallel = 1 },
        ]",
    );
    let (_leader, api) = (system.leader(), Api::serve(&system));
    let run = system.submit("flow", json!({}));
    let send = |name: &str, key: &str, input: u32| {
        let request = api.request("POST", &format!("runs/{run}/signals/{name}")).header("idempotency-key", key);
        api.send(request.json(&json!({"input": input})))
    };
    send("note", "a", 1).expect(200);
    send("note", "b", 2).expect(200);
    assert_has(&send("note", "c", 3).expect(409).to_string(), &["limits.signals"]);
    send("note", "b", 2).expect(200);
    send("note", "b", 9).expect(409);
    send(&"n".repeat(129), "d", 0).expect(400);
    api.post("runs/nobody/signals/note", json!({})).expect(404);
    api.post(&format!("runs/{run}/wake"), json!({})).expect(409);

    // A signal that is waited for is never unread, so it passes. The refused one can then be sent again.
    send("start", "a", 0).expect(200);
    send("note", "c", 3).expect(200);
    assert_eq!(completed(ended(&system, &run)), json!([1, 2, 3]));
}

#[test]
fn a_signal_that_breaks_its_contract_goes_to_a_person() {
    let system = system("workflows.flow.steps = [{ id = 'wait', wait_for = 'go', produces = 'choice@1' }]");
    let _leader = system.leader();
    let run = system.submit("flow", json!({}));
    let send_wrong = || {
        signal(&system, &run, "go", json!({"item": "two"})).expect(0);
        let wait = await_entries(&system, &run, "waiting", 1)[0].take();
        assert_eq!((&wait["cause"], &wait["mismatches"][0]["path"]), (&json!("bad_output"), &json!("$.item")));
    };
    send_wrong();
    system.muster(&["escalations", "resolve", &run, "--retry"]).expect(0);
    await_entries(&system, &run, "suspended", 1);
    send_wrong();
    assert_has(&system.muster(&["escalations", "resolve", &run, "--payload", "{}"]).expect(2).stderr, &["$.item"]);
    system.muster(&["escalations", "resolve", &run, "--payload", r#"{"item": 2}"#]).expect(0);
    assert_eq!(completed(ended(&system, &run)), json!({"item": 2}));
}

#[test]
fn signals_that_were_sent_while_no_leader_ran_keep_their_order() {
    const COUNT: usize = 12;
    let system =
        system("workflows.flow.steps = [{ id = 'notes', wait_for = 'note', for_each = 'input', max_parallel = 1 }]");
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let numbers: Value = (0..COUNT).collect();
    let run = system.submit("flow", numbers.clone());
    peer.await_events(&run, "parked", 1);
    leader.stop().expect(0);
    for number in 0..COUNT {
        let _sender = system.spawn(&["runs", "signal", &run, "note", "--input", &number.to_string()]);
        peer.await_stored("inbox.leader.control", number + 1);
    }
    let _leaders = [(); 2].map(|()| Process::spawn("leader", &mut system.command("muster-leader")));
    assert_eq!(completed(ended(&system, &run)), numbers);
}

#[test]
fn a_new_leader_reads_a_backlog_of_signals_only_once() {
    const COUNT: u64 = 100;
    let system = system("workflows.flow.steps = [{ id = 'wait', wait_for = 'go' }]");
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let runs = submit_all(&system, "flow", (0..COUNT).map(|_| json!({})));
    peer.await_stored("inbox.>", 0);
    leader.stop().expect(0);
    side_by_side(&system, COUNT, async |client, number| {
        assert!(!client.signal(&runs[number as usize], "go", json!(1), None).await.unwrap());
    });
    let reads = peer.reads("inbox", || {
        let leader = system.leader();
        eventually("all have ended", || (leader.log().matches("is complete").count() == runs.len()).then_some(()));
    });
    assert!(reads.len() < 4 * runs.len(), "{} reads", reads.len());
}
