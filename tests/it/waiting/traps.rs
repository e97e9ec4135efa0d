//! What can go wrong with any parked run, whatever it waits for: one test for each way.

use std::time::{Duration, SystemTime};

use muster::{Answer, Request, UsageKind};
use serde_json::{Value, json};

use super::{await_entries, ended, side_by_side, signal, sleep_until, system, time};
use crate::operation::{most_at_once, submit_all};
use crate::support::api::Api;
use crate::support::peer::Peer;
use crate::support::{assert_has, completed, eventually};

#[test]
fn a_wake_up_that_races_the_parking_is_not_lost() {
    let system = system(
        "workflows.inner.steps = [{ id = 'a', wait_for = 'go' }, { id = 'b', wait_for = 'go' }]
        workflows.outer.steps = [{ id = 'a', wait_for = 'go' }, { id = 'inner', agent = 'inner' }]",
    );
    let _leaders = [system.leader(), system.leader()];
    side_by_side(&system, 24, async |client, number| {
        let watch = client.submit(Request::new("outer", json!({}))).await.unwrap();
        // Each signal comes a little after the one before it was taken, which is when the run parks again.
        for payload in 0..3 {
            tokio::time::sleep(Duration::from_millis(number)).await;
            client.signal(watch.run_id(), "go", payload, None).await.unwrap();
        }
        assert_eq!(watch.finish().await.unwrap().output, 2);
    });
}

#[test]
fn early_signals_are_kept_in_order_and_taken_once_for_each_key() {
    let system = system(
        "workflows.flow.steps = [
          { id = 'start', wait_for = 'start' },
          { id = 'notes', wait_for = 'note', for_each = '[1, 2, 3, 4]', max_parallel = 1, timeout = '1s' },
        ]",
    );
    let leader = system.leader();
    let run = system.submit("flow", json!({}));
    let send =
        |key: &str, payload: &str| system.muster(&["runs", "signal", &run, "note", "--id", key, "--input", payload]);
    for (key, payload) in [("z", "1"), ("a", "2"), ("z", "1"), ("m", "3")] {
        send(key, payload).expect(0);
    }
    drop(leader);
    let _leader = system.leader();
    send("a", "2").expect(0);
    assert_has(&send("a", "9").expect(2).stderr, &["another payload"]);
    signal(&system, &run, "start", json!({})).expect(0);
    assert_eq!(completed(ended(&system, &run)), json!([1, 2, 3, null]));
}

#[test]
fn an_answer_that_races_its_timeout_either_counts_or_is_told_that_it_lost() {
    let system = system("workflows.flow.steps = [{ id = 'a', ask = 'Which?', timeout = '3s' }]");
    let _leader = system.leader();
    side_by_side(&system, 16, async |client, number| {
        let asked = client.submit(Request::new("flow", json!({}))).await.unwrap().finish().await.unwrap();
        // On a busy machine the timeout may come before the question is seen.
        let Some(question) = asked.waiting.first() else { return };
        let ending = client.watch(&asked.run_id).await.unwrap().through_waits().finish();
        let answer = || client.answer(question, Answer::value("mine"));
        sleep_until(time(&json!(question.until)) - Duration::from_millis(120) + Duration::from_millis(number * 10))
            .await;
        let answered = answer().await.map_err(|error| error.usage_kind());
        let output = ending.await.unwrap().output;
        match answered {
            Ok(is_logged) => assert_eq!((is_logged, output), (true, json!("mine"))),
            Err(kind) => {
                assert_eq!((kind, output), (Some(UsageKind::Conflict), Value::Null));
                assert_has(answer().await.unwrap_err().message(), &["time"]);
            }
        }
    });
}

/// `operation::cost` has the same for approvals.
#[test]
fn the_wake_up_of_one_child_does_not_touch_the_others() {
    let system = system(
        "workflows.child.steps = [{ id = 'a', wait_for = 'go-{{ input }}' }]
        workflows.flow.steps = [{ id = 'each', agent = 'child', for_each = 'input', max_parallel = 100 }]",
    );
    let (_leader, peer, api) = (system.leader(), Peer::new(&system), Api::serve(&system));
    let run = system.submit("flow", (0..20).collect());
    await_entries(&system, &run, "suspended", 20);
    let await_parked = || eventually("every run has parked", || peer.stored("inbox.>").is_empty().then_some(()));
    await_parked();
    let logged = peer.stored("log.>").last().unwrap().sequence;

    api.post(&format!("runs/{run}/signals/go-7"), json!({"input": 7})).expect(200);
    eventually("the child has ended", || (system.show(&run)["steps"][0]["items_done"] == 1).then_some(()));
    await_parked();
    let written = peer.stored("log.>").into_iter().filter(|entry| entry.sequence > logged);
    let logs: std::collections::BTreeSet<String> = written.map(|entry| entry.subject).collect();
    assert_eq!(logs.len(), 2, "only the parent and that child are claimed: {logs:?}");
}

#[test]
fn a_long_log_is_read_in_batches_on_a_wake_up() {
    let system = system(
        "workflows.flow.steps = [
          { id = 'many', agent = 'echo', for_each = 'range(100) | list', max_parallel = 1 },
          { id = 'pause', wait_for = 'go' },
        ]",
    );
    let (replicas, peer) = (system.start(&["echo"]), Peer::new(&system));
    let run = system.submit("flow", json!({}));
    await_entries(&system, &run, "suspended", 1);
    peer.await_stored("inbox.>", 0);
    // A new leader has nothing of the run in its memory.
    drop(replicas);
    let _leader = system.leader();
    let entries = peer.stored("log.>").len();
    let reads = peer.reads("log", || drop(signal(&system, &run, "go", json!(1)).expect(0)));
    // The broker gives one entry for each request, so a batch is many requests at once, for entries far apart.
    let sequences: Vec<u64> =
        reads.iter().filter(|(sender, _)| sender == "leader").filter_map(|(_, from)| *from).collect();
    let one_by_one = sequences.windows(2).filter(|pair| pair[1] == pair[0] + 1).count();
    assert!(
        entries >= 100 && sequences.len() >= entries && one_by_one < entries / 2,
        "{entries} entries: {sequences:?}"
    );
    assert_eq!(completed(ended(&system, &run)), 1);
}

#[test]
fn timers_that_fall_due_together_are_admitted_by_the_leaders_concurrency() {
    let system = system(
        "leader.concurrency = 2
        workflows.flow.steps = [{ id = 'nap', sleep = '3s' }, { id = 'work', agent = 'echo' }]",
    );
    let (leader, _echo) = (system.leader(), system.agent("echo"));
    let runs = submit_all(&system, "flow", (0..12).map(|_| json!({"sleep_ms": 100})));
    for run in &runs {
        eventually("the run has begun", || (system.show(run)["status"] != "pending").then_some(()));
    }
    let all_due = SystemTime::now() + Duration::from_secs(3);
    leader.stop().expect(0);
    eventually("every timer is due", || (SystemTime::now() > all_due).then_some(()));

    let _leader = system.leader();
    runs.iter().for_each(|run| drop(completed(ended(&system, run))));
    assert_eq!(system.ran("echo", "start").len(), 12);
    assert!(most_at_once(&system, "echo") <= 2);
}
