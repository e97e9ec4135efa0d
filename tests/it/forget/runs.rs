//! What is erased of a run, what is refused, and what stays whole.

use muster::{Forget, Request};
use serde_json::{Value, json};

use super::{MARKER, NESTED, assert_nowhere, assert_stored_in, connect, ended, filled_with, forget, kept};
use super::{large_input, stores_with, submit};
use crate::messages::{GARDEN, consumed, memories};
use crate::support::api::Api;
use crate::support::peer::{Identity, Peer, frame};
use crate::support::{System, assert_has, completed, each, eventually};

const EVERYTHING: &str = r#"
agents.keeper.binary = "test-agent"
agents.code = { binary = "test-agent", calls = ["deep"] }
agents.set.exec = ["sh", "-c", 'cat > "$MUSTER_STATE_FILE"; echo 1']
workflows.keep.steps = [{ id = "keep", agent = "keeper" }]
workflows.deep.steps = [{ id = "keep", agent = "keep" }]
workflows.all.steps = [
  { id = "deep", agent = "deep", input = "{{ input.large }}" },
  { id = "set", agent = "set", input = { session_state = { name = "{{ input.name }}", notes = "{{ input.notes }}" } } },
  { id = "code", agent = "code", input = { script = "{{ input.script }}" } },
]
"#;

/// Makes a run that has the marker in every place that a run can put it, and returns its report.
fn leave_everywhere(system: &System, id: &str, marker: &str) -> Value {
    let script = json!([
        {"emit": marker},
        {"call": "deep", "target": "deep", "input": marker},
        {"wait_for": "paid"},
        {"ask": "sure", "question": marker, "show": marker},
    ]);
    let (large, notes) = (filled_with(marker, 700_000), filled_with(marker, 20_000));
    let input = json!({"name": marker, "large": large, "notes": notes, "script": script});
    submit(system, Request::new("all", input).id(id).session(marker).label("customer", marker));
    let signal = |text: &str| system.muster(&["runs", "signal", id, "paid", "--input", &json!(text).to_string()]);
    signal(&notes).expect(0);
    eventually("it asks", || (system.show(id)["status"] == "waiting").then_some(()));
    system.muster(&["runs", "answer", id, marker]).expect(0);
    let report = ended(system, id);
    assert_eq!(report["status"], "complete", "{}", report["errors"]);

    // A signal that comes too late is a dead letter.
    let late = json!({"send": {"name": "paid", "key": "late", "payload": {"value": marker}}});
    let late = frame("SIGNAL", "operator", "leader", (id, id), late);
    let letters = system.dead_letters().len();
    Peer::new(system).send(&Identity::of(system, "operator"), "inbox.leader.control", &late);
    eventually("it is refused", || (system.dead_letters().len() > letters).then_some(()));
    report
}

#[test]
fn a_marker_stays_only_where_the_command_says_and_other_runs_are_whole() {
    const OTHER: &str = "John-Roe-of-Oak-Lane";
    let system = System::new(EVERYTHING);
    let _processes = system.start(&["keeper", "code", "set"]);
    let peer = Peer::new(&system);
    leave_everywhere(&system, "order.1", MARKER);
    // Its id begins with the id of the run that is erased.
    let other = leave_everywhere(&system, "order.1.b", OTHER);
    peer.await_stored("inbox.>", 0);
    assert_stored_in(&peer, MARKER, &["log", "result", "note", "blob", "index", "session", "dead"]);
    let (ours, others) = (peer.subjects_with(MARKER), peer.subjects_with(OTHER));

    let label = format!("customer={MARKER}");
    let counted = system.muster(&["forget", "--label", &label]).expect(0);
    assert_has(&(counted.stdout + &counted.stderr), &["would erase 1 run (order.1)", "--yes"]);
    assert_eq!(peer.subjects_with(MARKER), ours);

    let forgotten = forget(&system, &["--label", &label]);
    let removed = &forgotten["removed"];
    assert_eq!(json!([removed["runs"], removed["nested_runs"], removed["dead_letters"]]), json!([1, 4, 1]));
    assert_eq!(kept(&forgotten, "session"), json!([MARKER]));
    for subject in peer.subjects_with(MARKER) {
        let places = ["session.", "index.session.", "blob.%0A", "blob.%0D"];
        assert!(places.iter().any(|place| subject.starts_with(&format!("{place}{MARKER}"))), "{subject}");
    }
    assert_has(&system.muster(&["runs", "show", "order.1"]).expect(2).stderr, &["was forgotten"]);

    let said = system.muster(&["forget", "--session", MARKER, "--yes"]).expect(0).stdout;
    assert_has(&said, &["session entries: 1", "Not erased", "traces", "memories", "backups"]);
    assert_nowhere(&peer, MARKER);

    assert_eq!(peer.subjects_with(OTHER), others);
    let postings = peer.stored("label.term.*");
    assert_eq!(
        each(&postings.iter().map(|posting| posting.content()).collect(), "/record/run_id"),
        json!(["order.1.b", "order.1.b"])
    );
    assert!(system.show("order.1.b") == other);
    assert_eq!(each(&system.muster(&["runs", "list", "--json"]).json()["runs"], "/run_id"), json!(["order.1.b"]));
    assert_eq!(system.dead_letters().len(), 1);
    assert_eq!(forget(&system, &["order.1"])["removed"], json!({}));
}

#[test]
fn an_unfinished_run_a_nested_one_and_a_bad_request_are_refused() {
    let system = System::new(NESTED);
    let labelled = |id: &str, input| Request::new("outer", input).id(id).label("customer", "c");
    let refusal = |what: &[&str]| system.muster(&[&["forget", "--yes"], what].concat()).expect(2).stderr;
    let mut processes = system.start(&["echo"]);
    completed(ended(&system, &submit(&system, labelled("done", json!(MARKER)))));
    submit(&system, labelled("going", json!({"wait_for": "go"})));
    let nested = system.await_starts("echo", 2)[0]["run"].as_str().unwrap().to_owned();

    assert_has(&refusal(&["going"]), &["`going` has not ended", "muster runs cancel"]);
    assert_has(&refusal(&["--label", "customer=c"]), &["nothing was erased", "`going`"]);
    assert_has(&refusal(&[&nested]), &["is a part of run `done`"]);
    assert_has(&refusal(&["nobody"]), &["there is no run `nobody`"]);
    assert_has(&refusal(&["--label", "customer"]), &["KEY=VALUE"]);
    assert_has(&refusal(&["--label", "customer=c", "--label", "customer=d"]), &["two values"]);
    assert_has(&refusal(&[]), &["required"]);
    assert_eq!(forget(&system, &["--label", "customer=d"])["runs"], json!([]));
    assert_eq!(completed(system.show("done")), MARKER);

    // The leader does not rely on the client's check.
    let (peer, operator) = (Peer::new(&system), Identity::of(&system, "operator"));
    let request = frame("FORGET", "operator", "leader", ("r", "r"), json!({"runs": ["going"]}));
    peer.send(&operator, "inbox.leader.control", &request);
    assert_eq!(peer.await_stored("index.receipt.>", 1)[0].content()["record"]["unfinished"], json!(["going"]));
    system.write("go", "");
    completed(ended(&system, "going"));

    processes.remove(0).stop().expect(0);
    submit(&system, labelled("queued", json!({})));
    assert_has(&refusal(&["queued"]), &["`queued` has not ended"]);
}

#[test]
fn the_client_and_the_api_erase_failed_and_cancelled_runs() {
    let system = System::new(&format!("{NESTED}\nagents.absent.binary = 'test-agent'"));
    let _processes = system.start(&["echo"]);
    let (peer, api, (runtime, client)) = (Peer::new(&system), Api::serve(&system), connect(&system));
    let failed = system.submit("outer", json!({"fail": true, "name": MARKER}));
    assert_eq!(ended(&system, &failed)["status"], "failed");
    assert!(!runtime.block_on(client.forget(Forget::run(&failed).dry_run())).unwrap().erased);
    assert_stored_in(&peer, MARKER, &["log"]);
    assert_eq!(runtime.block_on(client.forget(Forget::run(&failed))).unwrap().removed["nested_runs"], 1);
    assert_nowhere(&peer, MARKER);

    // No replica takes this run's task.
    submit(&system, Request::new("absent", large_input(MARKER)).id("stuck").label("customer", "c"));
    peer.await_stored("inbox.absent.*", 1);
    let request = json!({"labels": {"customer": "c"}, "confirm": true});
    api.post("forget", request.clone()).expect(409);
    api.post("runs/stuck/cancel", json!({})).expect(200);
    api.await_status("stuck", "cancelled");
    for bad in
        [json!({"confirm": true}), json!({"labels": {}, "confirm": true}), json!({"run_id": "a", "session_id": "b"})]
    {
        api.post("forget", bad).expect(400);
    }
    assert_eq!(api.post("forget", json!({"run_id": "stuck"})).expect(200)["erased"], false);
    assert_eq!(api.post("forget", request).expect(200)["runs"], json!(["stuck"]));
    assert_nowhere(&peer, MARKER);
    assert!(peer.stored("inbox.absent.*").is_empty());
    api.get("runs/stuck").expect(404);
    api.submit("stuck", "echo", json!({})).expect(409);
}

#[test]
fn messages_are_erased_and_the_agent_that_remembers_one_is_named() {
    let system = System::new(GARDEN);
    let _processes = system.start(&["adam", "stone"]);
    let peer = Peer::new(&system);
    let rock = format!("a rock for {MARKER}");
    // `eve` is not running, and `cain` may not be told anything.
    let say = ["stone", "eve", "cain"].map(|to| json!({"to": to, "content": rock}));
    let report = system.run("adam", json!({"say": say}));
    consumed(&system, report["output"]["said"][0]["id"].as_str().unwrap());
    let other = crate::messages::send(&system, "of another run", &[]);
    assert_stored_in(&peer, MARKER, &["inbox", "mail", "memory"]);

    let forgotten = forget(&system, &[report["run_id"].as_str().unwrap()]);
    assert_eq!((kept(&forgotten, "memory"), &forgotten["removed"]["messages"]), (json!(["stone"]), &json!(3)));
    assert_eq!(Vec::from_iter(stores_with(&peer, MARKER)), ["memory"]);
    assert_eq!(each(&memories(&system, "stone"), "/content"), json!([rock]));
    let _eve = system.agent("eve");
    consumed(&system, &other);
}

#[test]
fn more_runs_than_one_request_takes_are_erased() {
    let system = System::new("agents.echo.binary = 'test-agent'");
    let _processes = system.start(&["echo"]);
    let (runtime, client) = connect(&system);
    let run = |number: usize| match number % 10 {
        0 => client.run(Request::new("echo", "other").label("customer", "d")),
        _ => client.run(Request::new("echo", MARKER).label("customer", "c")),
    };
    for first in (0..600).step_by(50) {
        runtime.block_on(futures_util::future::try_join_all((first..first + 50).map(run))).unwrap();
    }
    let peer = Peer::new(&system);
    peer.await_stored("inbox.>", 0);
    let others = peer.subjects_with("other");
    assert_eq!(forget(&system, &["--label", "customer=c"])["removed"]["runs"], 540);
    assert_nowhere(&peer, MARKER);
    assert_eq!(peer.subjects_with("other"), others);
}

#[test]
fn a_local_system_that_is_not_running_is_started_for_it() {
    let system = System::empty();
    system.write_manifest("agents.echo.exec = ['cat']");
    system.muster(&["run", "echo", MARKER, "--id", "local"]).expect(0);
    assert_eq!(forget(&system, &["local"])["removed"]["runs"], 1);
    assert_has(&system.muster(&["runs", "show", "local"]).expect(2).stderr, &["was forgotten"]);
}
