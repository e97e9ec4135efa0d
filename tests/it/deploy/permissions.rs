//! The generated users may do all that Muster does, and nothing in another's name.

use serde_json::json;

use super::{assert_no_violation, guarded, key_of, muster_as, replica};
use crate::messages::{GARDEN, consumed, memories};
use crate::support::model::{ScriptedModel, call, text};
use crate::support::peer::{Identity, frame};
use crate::support::{System, assert_has, completed, each, eventually};

const WORK: &str = r#"
agents.work.binary = "test-agent"
agents.set.exec = ["sh", "-c", 'cat > "$MUSTER_STATE_FILE"; cat "$MUSTER_CONTEXT_FILE"']
workflows.inner.steps = [{ id = "work", agent = "work" }]
workflows.outer.steps = [{ id = "inner", agent = "inner" }]
workflows.asked.steps = [{ id = "work", agent = "work", approve = "before" }]
"#;

#[test]
fn runs_cancels_large_payloads_sessions_and_commands_need_no_more() {
    let system = guarded(WORK);
    let [leader, worker, _set] = ["leader", "work", "set"].map(|name| replica(&system, name));
    assert_has(&worker.log(), &["probes and metrics are at"]);
    completed(system.run("outer", json!({"once": "paid", "fail_until": 2})));

    let large = json!({"text": "x".repeat(3_000_000)});
    system.write("large.json", large.to_string());
    assert!(completed(system.muster(&["run", "work", "--input", "@large.json", "--json"]).json()) == large);

    let in_session = |input: &str| system.muster(&["run", "set", "--input", input, "--session", "s", "--json"]).json();
    completed(in_session(r#"{"session_state": {"n": 1}}"#));
    assert_eq!(completed(in_session("{}"))["session_state"], json!({"n": 1}));

    let asked = system.run("asked", json!({}));
    let asked = asked["run_id"].as_str().unwrap();
    system.muster(&["escalations", "list"]).expect(0);
    system.muster(&["runs", "approve", asked]).expect(0);
    eventually("it is approved", || (system.show(asked)["status"] == "complete").then_some(()));

    let started = system.ran("work", "start").len();
    let held = system.submit("work", json!({"wait_for": "go"}));
    system.await_starts("work", started + 1);
    drop((leader, worker));
    let _successors = ["leader", "work"].map(|name| replica(&system, name));
    system.await_starts("work", started + 2);
    for command in
        ["agents", "inbox peek work", "runs list", "runs list --session s", "contracts usage", "check --live"]
    {
        system.muster(&command.split(' ').collect::<Vec<_>>()).expect(0);
    }
    system.muster(&["runs", "cancel", &held]).expect(0);
    assert_eq!(system.watch(&held)["status"], "cancelled");
    system.write("go", "");
    system.muster(&["runs", "retry", &held]).expect(0);
    assert_eq!(system.muster(&["replay", "set", "--yes", "--json"]).expect(0).json()["summary"]["compared"], 2);
    assert_no_violation(&system);
}

#[test]
fn operations_signals_and_undo_need_no_more() {
    let system = guarded(
        "agents.work = { binary = 'test-agent', calls = ['work', 'paid'] }
         workflows.paid.steps = [{ id = 'hold', agent = 'work', undo = 'work' }, { id = 'due', wait_for = 'paid' }]",
    );
    let _processes = ["leader", "work"].map(|name| replica(&system, name));
    let calls = [json!({"text": "x".repeat(20_000)}), json!({})]
        .map(|input| json!({"call": "c", "target": "paid", "input": input}));
    let run = system.submit("work", json!({"script": [{"sleep": "nap", "for": "1h"}, calls[0], calls[1]]}));
    let await_suspended =
        |step: &str| eventually(step, || (system.show(&run)["suspended"][0]["step"] == step).then_some(()));
    await_suspended("nap");
    system.muster(&["runs", "wake", &run]).expect(0);
    system.muster(&["runs", "signal", &run, "paid"]).expect(0);
    await_suspended("c.2/due");
    system.muster(&["runs", "cancel", &run]).expect(0);
    assert_has(&system.watch(&run)["steps"].to_string(), &["undo:c/hold"]);
    assert_no_violation(&system);
}

#[test]
fn schedules_need_no_more() {
    let system = guarded(&format!("{WORK}schedules.tick = {{ target = 'work', every = '1s' }}"));
    let _processes = ["leader", "work"].map(|name| replica(&system, name));
    system.await_starts("work", 2);
    for command in ["pause tick", "run tick", "resume tick", "list"] {
        system.muster(&[vec!["schedules"], command.split(' ').collect()].concat()).expect(0);
    }
    assert_no_violation(&system);
}

#[test]
fn expiring_runs_needs_no_more() {
    let system = guarded(&format!("limits.retention = '1s'\n{WORK}"));
    let _processes = ["leader", "work"].map(|name| replica(&system, name));
    let run = system.submit("outer", json!({"text": "x".repeat(100_000), "wait_for": "go"}));
    system.await_starts("work", 1);
    system.write("go", "");
    // So many expire together that the leader reads them through consumers.
    system.write("in.jsonl", "1\n".repeat(40));
    system.muster(&["batch", "work", "in.jsonl", "--label", "a=b"]).expect(0);
    eventually("the run has expired", || (system.muster(&["runs", "show", &run]).code != Some(0)).then_some(()));
    eventually("all have", || (system.muster(&["runs", "list", "--json"]).json()["runs"] == json!([])).then_some(()));
    assert_no_violation(&system);
}

#[test]
fn a_replica_that_may_not_listen_for_probes_is_not_taken_for_dead() {
    let system = guarded(WORK);
    let permissions = system.read("deploy/nats/permissions.conf");
    assert!(permissions.contains("probe.work.*"));
    system.write("deploy/nats/permissions.conf", permissions.replace("probe.work.*", "cancel.work"));
    system.broker().signal(rustix::process::Signal::HUP);
    system.broker().await_log("Reloaded server configuration");
    let [leader, _first, _second] = ["leader", "work", "work"].map(|name| replica(&system, name));
    completed(system.run("work", json!({"sleep_ms": 3000})));
    assert_eq!(system.ran("work", "start").len(), 1);
    assert!(!leader.log().contains("is gone"));
}

#[test]
fn forgetting_needs_no_more_and_gives_the_operator_no_purge() {
    let system = guarded(&format!("{WORK}{GARDEN}"));
    let _processes = ["leader", "work", "set", "adam"].map(|name| replica(&system, name));
    let large = json!({"session_state": {"text": "x".repeat(20_000)}});
    let say = json!({"say": [{"to": "eve", "content": "Water."}]});
    for (target, input) in [("outer", &large), ("set", &large), ("adam", &say)] {
        system.muster(&["run", target, "--input", &input.to_string(), "--session", "s"]).expect(0);
    }
    let removed = system.muster(&["forget", "--session", "s", "--yes", "--json"]).expect(0).json()["removed"].take();
    assert_eq!(json!([removed["runs"], removed["messages"], removed["session_entries"]]), json!([3, 1, 1]));
    assert_no_violation(&system);
    let purges = ["log", "session"].map(|stream| format!("$JS.API.STREAM.PURGE.muster_test_{stream}"));
    assert_refused(&system, "operator", &[&purges[0], &purges[1], "$JS.API.STREAM.MSG.DELETE.muster_test_dead"], &[]);
}

#[test]
fn forgetting_with_the_permissions_of_an_earlier_release_says_so_and_goes_on_later() {
    let system = guarded(WORK);
    let permissions = system.read("deploy/nats/permissions.conf");
    let reload = |text: &str| {
        let reloads = || system.broker().log().matches("Reloaded server configuration").count();
        let before = reloads();
        system.write("deploy/nats/permissions.conf", text);
        system.broker().signal(rustix::process::Signal::HUP);
        eventually("the broker has reloaded", || (reloads() > before).then_some(()));
    };
    reload(&permissions.replace("PURGE.muster_test_wait", "PURGE.muster_test_log"));
    let _processes = ["leader", "work"].map(|name| replica(&system, name));
    system.muster(&["run", "outer", "--input", "{}", "--id", "r"]).expect(0);
    assert_has(&system.muster(&["forget", "r", "--yes"]).stderr, &["cannot erase the runs yet", "permissions"]);
    reload(&permissions);
    system.muster(&["forget", "r", "--yes"]).expect(0);
    assert_eq!(system.muster(&["runs", "list", "--json"]).json()["runs"], json!([]));
}

#[test]
fn messages_memories_and_paced_models_need_no_more() {
    let model = ScriptedModel::new(|asked, _| match (asked.model(), asked.turn()) {
        ("lead", 0) => call("chat", json!({"task": "greet"})),
        _ => text("Hello."),
    });
    let system = guarded(&format!(
        "{}models.lead.requests_per_minute = 6000\nmodels.member.requests_per_minute = 6000\n{GARDEN}\
         agents.chat.model = 'member'\nteams.desk = {{ model = 'lead', mode = 'coordinate', members = ['chat'] }}",
        model.tables(&["lead", "member"])
    ));
    let _processes = ["leader", "adam", "eve", "cain", "stone", "chat"].map(|name| replica(&system, name));
    completed(system.run("desk", json!("hello")));

    system.muster(&["tick", "3"]).expect(0);
    let say = json!([
        {"to": "stone", "content": "a rock"},
        {"to": "eve", "content": "Water.", "after_seconds": 0.2},
        {"to": "eve", "content": "there?", "kind": "question"},
    ]);
    let output = completed(system.run("adam", json!({"say": say, "wait_ms": 60_000})));
    assert_eq!(output["reply"]["content"], "here");
    let [_, water] = [0, 1].map(|index| consumed(&system, output["said"][index]["id"].as_str().unwrap()));
    assert_eq!(each(&memories(&system, "stone"), "/content"), json!(["a rock"]), "{water}");
    completed(system.run("eve", json!({"verify": output["said"][1]["id"]})));
    assert_eq!(each(&memories(&system, "eve"), "/status"), json!(["verified"]));

    let refused = completed(system.run("cain", json!({"say": [{"to": "eve", "content": "x"}]})));
    assert_has(&refused["said"].to_string(), &["`talks_to`"]);
    muster_as(&system, "adam", &["send", "--from", "adam", "eve", "start"]).expect(0);
    eventually("eve's run has spoken", || {
        system.ran("adam", "start").iter().any(|line| line["content"] == "from a run").then_some(())
    });
    assert_no_violation(&system);
}

/// Publishes and subscribes as an identity, and waits until the broker has logged a refusal of each.
fn assert_refused(system: &System, identity: &str, publish: &[&str], subscribe: &[&str]) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let options = async_nats::ConnectOptions::with_nkey(system.read(&key_of(identity)).trim().to_owned());
    let _open = runtime.block_on(async {
        let client = options.connect(system.url.as_ref().unwrap()).await.unwrap();
        for subject in publish {
            client.publish(subject.to_string(), "".into()).await.unwrap();
        }
        for subject in subscribe {
            client.subscribe(subject.to_string()).await.unwrap().unsubscribe().await.unwrap();
        }
        client.flush().await.unwrap();
        client
    });
    for (kind, subjects) in [("Publish Violation", publish), ("Subscription Violation", subscribe)] {
        for subject in subjects {
            let is_logged = |line: &str| line.contains(kind) && line.contains(&format!("\"{subject}\""));
            eventually(&format!("{subject} is refused"), || system.broker().log().lines().any(is_logged).then_some(()));
        }
    }
}

#[test]
fn nobody_acts_in_the_name_of_another_and_a_stranger_cannot_log_in() {
    let system = guarded(GARDEN);
    let _leader = replica(&system, "leader");
    let publish = [
        "muster.test.result.r.r.eve.t.1",
        "muster.test.presence.eve.one",
        "muster.test.live.r.r.eve",
        "muster.test.memory.eve.m",
        "muster.test.mail.eve.m.queued",
        "muster.test.inbox.eve.any",
        "muster.test.inbox.cain.mail",
        "muster.test.inbox.leader.runs-0",
        "muster.test.inbox.leader.control",
        "muster.test.log.r.r",
        "muster.test.cancel.eve",
        "$JS.API.CONSUMER.MSG.NEXT.muster_test_inbox.eve~any",
        "$JS.ACK.muster_test_inbox.eve~any.1.1.1.0.0",
        "$JS.API.STREAM.MSG.GET.muster_test_log",
        "$JS.API.STREAM.MSG.DELETE.muster_test_inbox",
        "$JS.API.STREAM.PURGE.muster_test_result",
    ];
    assert_refused(&system, "adam", &publish, &["muster.test.inbox.eve.*", "_INBOX.test.eve.>", "muster.test.>"]);
    assert_refused(&system, "operator", &["muster.test.inbox.adam.any", "muster.test.log.a.a"], &[]);
    assert_refused(&system, "leader", &["muster.test.memory.adam.m", "$JS.API.STREAM.DELETE.muster_test_log"], &[]);

    system.write(&key_of("stranger"), nkeys::KeyPair::new_user().seed().unwrap());
    let stranger = muster_as(&system, "stranger", &["runs", "list"]);
    assert_ne!(stranger.code, Some(0));
    assert_has(&stranger.stderr, &["authorization"]);
}

#[test]
fn queues_parked_runs_and_a_deploy_need_no_more() {
    let system = guarded("limits.drain = '0s'\nleader.concurrency = 1\nagents.worker.binary = 'test-agent'");
    let (mut leader, worker) = (replica(&system, "leader"), replica(&system, "worker"));
    let runs = [1, 2].map(|n| system.submit("worker", json!({"n": n, "wait_for": "go"})));
    system.await_starts("worker", 1);
    worker.stop().expect(0);
    for _ in 0..2 {
        leader.stop().expect(0);
        leader = replica(&system, "leader");
    }
    // The second run starts only once the first has parked.
    system.await_stalled(&runs[1], "no live replica");
    system.write("go", "");
    let _worker = replica(&system, "worker");
    runs.iter().for_each(|run| drop(completed(system.watch(run))));
    system.muster(&["check", "--live"]).expect(0);
    assert_no_violation(&system);
}

#[test]
fn priorities_need_no_more() {
    let system = guarded(WORK);
    let _processes = ["leader", "work"].map(|name| replica(&system, name));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let options = async_nats::ConnectOptions::with_nkey(system.read(&key_of("operator")).trim().to_owned());
    let client = runtime.block_on(options.connect(system.url.as_ref().unwrap())).unwrap();
    for priority in ["high", "low"] {
        let body = json!({"target": "outer", "input": {"value": 1}, "priority": priority});
        let task = frame("TASK", "operator", "leader", (priority, priority), body);
        let subject = format!("inbox.leader.runs-0~{priority}");
        let sealed = Identity::of(&system, "operator").seal("frame", &subject, &task);
        runtime.block_on(client.publish(format!("muster.test.{subject}"), sealed.into())).unwrap();
        eventually("the run is known", || system.muster(&["runs", "show", priority]).code.filter(|code| *code == 0));
        let report = system.watch(priority);
        assert_eq!([&report["status"], &report["priority"]], ["complete", priority]);
    }
    assert_no_violation(&system);
}

#[test]
fn a_lane_that_lacks_its_permission_is_named_by_the_step_and_the_probe() {
    let system = guarded("agents.worker.binary = 'test-agent'");
    system.write("contracts/n/1.0.0.json", "{}");
    system.write_manifest("agents.worker = { binary = 'test-agent', accepts = 'n@1' }");
    let (_leader, worker) = (replica(&system, "leader"), replica(&system, "worker"));
    let run = system.submit("worker", json!(1));
    system.await_stalled(&run, "worker~n~1");
    worker.await_unready("`muster deploy`");

    system.muster(&["deploy", "nats"]).expect(0);
    system.broker().signal(rustix::process::Signal::HUP);
    assert_eq!(completed(system.watch(&run)), 1);
}
