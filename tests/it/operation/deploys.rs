//! A deploy is no crash, a crash leaves a mark, and a replica that cannot work says so.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{SYSTEM, submit_all, system};
use crate::support::api::Api;
use crate::support::peer::Peer;
use crate::support::{Process, System, assert_has, completed, each, eventually};

fn endings(report: &Value) -> Value {
    each(&report["results"][0]["starts"], "/ended")
}

#[test]
fn tasks_that_are_deployed_over_again_and_again_neither_run_alone_nor_fail() {
    let system = system("limits.drain = '0s'\nlimits.deliveries = 3");
    let (_leader, mut worker) = (system.leader(), system.agent("worker"));
    let runs = submit_all(&system, "worker", vec![json!({"wait_for": "go"}); 4]);
    for deploys in 1..=4 {
        system.await_starts("worker", 4 * deploys);
        worker.stop().expect(0);
        worker = system.agent("worker");
    }
    system.await_starts("worker", 20);
    assert_eq!(completed(system.run("worker", json!("quick"))), "quick");
    system.write("go", "");
    for report in runs.iter().map(|run| system.watch(run)) {
        assert_eq!(endings(&report), json!(["handed_back", "handed_back", "handed_back", "handed_back", "result"]));
        completed(report);
    }
}

#[test]
fn the_time_of_a_task_that_was_handed_back_stands_still() {
    let system =
        System::new("limits.drain = '0s'\nagents.worker = { binary = 'test-agent', timeout = '3s', max_attempts = 1 }");
    let (_leader, worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let run = system.submit("worker", json!({"wait_for": "go"}));
    peer.await_events(&run, "acked", 1);
    worker.stop().expect(0);
    let parked = peer.await_events(&run, "parked", 1);
    assert_eq!((&parked[0]["reason"], peer.events(&run, "overdue").len()), (&json!("replica"), 0));
    system.write("go", "");
    let _worker = system.agent("worker");
    completed(system.watch(&run));
}

#[test]
fn the_handler_of_a_message_outlives_more_deploys_than_it_has_attempts() {
    let system = System::new(
        "limits.drain = '0s'\nlimits.deliveries = 1\nagents.adam = { binary = 'test-talker', talks_to = ['eve'] }\n\
         agents.eve = { worker = ['python3', 'eve.py'], max_attempts = 1 }",
    );
    let handler = "import os, time, muster\nagent = muster.agent(lambda task: 1)\n@agent.on_message\ndef hear(task):\n    \
        open('heard', 'a').write('x')\n    while not os.path.exists('go') and not task.is_cancelled: time.sleep(0.02)\nagent.serve()\n";
    system.write("eve.py", handler);
    let eve = || Process::spawn("eve", system.command("muster-agent").arg("eve").env("PYTHONPATH", SDK)).ready();
    let (_leader, first) = (system.leader(), eve());
    let id = crate::messages::send(&system, "hello", &[]);
    eventually("the handler has begun", || (system.read("heard") == "x").then_some(()));
    first.stop().expect(0);
    system.write("go", "");
    let _second = eve();
    let events = crate::messages::consumed(&system, &id)["events"].to_string();
    assert!(system.read("heard") == "xx" && !events.contains("crash_loop"), "{events}");
}

#[test]
fn the_report_shows_the_start_that_a_killed_replica_made() {
    let system = system("");
    let (_leader, worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let run = system.submit("worker", json!({"wait_for": "go"}));
    let killed = peer.await_events(&run, "acked", 1)[0]["replica"].clone();
    drop(worker);
    system.write("go", "");
    let _worker = system.agent("worker");
    let report = system.watch(&run);
    assert_eq!(
        (endings(&report), &report["results"][0]["starts"][0]["replica"]),
        (json!(["replica_lost", "result"]), &killed)
    );
    assert_has(&system.muster(&["runs", "show", &run]).stdout, &["Started more than once", "replica lost"]);
}

const SDK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python");

/// Its worker says `ready` only while the file `loaded` is there.
fn with_worker() -> System {
    let manifest = "agents.py = { worker = ['python3', 'obedient.py', 'slow'], max_attempts = 1 }";
    let mut system =
        System::with_files(manifest, &[("obedient.py", include_str!("../../agent/obedient.py")), ("loaded", "")]);
    system.env.extend([("PYTHONPATH".into(), SDK.into()), ("MUSTER_HTTP_ADDR".into(), "127.0.0.1:0".into())]);
    system
}

fn kill_worker(start: &Value) {
    kill_process(Pid::from_raw(start["pid"].as_i64().unwrap() as i32).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn the_report_shows_the_start_that_a_killed_worker_made() {
    let system = with_worker();
    let _replicas = system.start(&["py"]);
    let run = system.submit("py", json!({"wait_for": "go"}));
    kill_worker(&system.await_starts("py", 1)[0]);
    system.await_starts("py", 2);
    system.write("go", "");
    assert_eq!(endings(&system.watch(&run)), json!(["worker_died", "result"]));
}

#[test]
fn a_replica_whose_worker_does_not_come_back_hands_its_tasks_back_and_is_not_ready() {
    let system = with_worker();
    let (_leader, sick) = (system.leader(), system.agent("py"));
    let run = system.submit("py", json!({"wait_for": "go"}));
    let start = system.await_starts("py", 1).remove(0);
    std::fs::remove_file(system.path("loaded")).unwrap();
    kill_worker(&start);
    sick.await_unready("its worker has not said `ready`");
    let next = system.submit("py", json!({}));
    system.await_stalled(&next, "`py` cannot work: its worker has not said `ready`");

    system.write("go", "");
    system
        .write("healthy/muster.toml", system.read("muster.toml").replace("'obedient.py', 'slow'", "'../obedient.py'"));
    [".muster/keys/py.key", "identities.toml"]
        .iter()
        .for_each(|file| system.write(&format!("healthy/{file}"), system.read(file)));
    system.write("healthy/go", "");
    let healthy = Process::spawn("py", system.command("muster-agent").args(["py", "--manifest", "healthy"])).ready();
    assert_eq!(endings(&system.watch(&run)), json!(["worker_died", "result"]));
    completed(system.watch(&next));

    healthy.stop().expect(0);
    system.write("loaded", "");
    completed(system.run("py", json!({})));
    assert_eq!(sick.probe("/readyz").0, 200);
}

#[test]
fn nothing_that_a_task_computes_delays_the_renewal_of_leases() {
    let contracts =
        [("contracts/n/1.0.0.json", r#"{"type": "string"}"#), ("contracts/n/2.0.0.json", r#"{"type": "object"}"#)];
    let mut system =
        System::with_files("agents.worker = { binary = 'test-agent', accepts = ['n@1', 'n@2'] }", &contracts);
    system.env.extend([("TOKIO_WORKER_THREADS".into(), "1".into()), ("MIGRATE_WHEN".into(), "go".into())]);
    let (_leader, _blocked, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let run = system.submit("worker", json!("old"));
    eventually("the migration has begun", || (system.read("migrating") == "x").then_some(()));

    // Twelve heartbeats are longer than a lease.
    let (_idle, mut beats) = (system.agent("worker"), std::collections::BTreeSet::new());
    eventually("the blocked replica goes on beating", || {
        let holds = |beat: &crate::support::peer::Stored| beat.content()["body"]["held"][0].is_string();
        beats.extend(peer.stored("presence.worker.*").into_iter().filter(holds).map(|beat| beat.sequence));
        (beats.len() > 12).then_some(())
    });
    system.write("go", "");
    assert_eq!((endings(&system.watch(&run)), system.read("migrating")), (json!(["result"]), "x".to_owned()));
}

#[test]
fn progress_comes_once_after_another_branch_is_approved_on_another_leader() {
    let manifest = r#"
        agents.worker.binary = "test-agent"
        agents.talk.exec = ["sh", "-c", "until [ -e go ]; do sleep 0.02; done; for n in 1 2 3; do echo note $n >&2; done; until [ -e end ]; do sleep 0.02; done; echo 1"]
        workflows.both.steps = [{ id = "talk", agent = "talk" }, { id = "a", agent = "worker", needs = [], approve = "before", input = { wait_for = "end" } }]"#;
    let system = System::new(manifest);
    let (replicas, peer) = (system.start(&["worker", "talk"]), Peer::new(&system));
    let run = system.submit("both", json!({}));
    peer.await_events(&run, "notified", 1);
    peer.await_events(&run, "acked", 1);
    let _second = system.leader();
    replicas[0].signal(Signal::STOP);
    system.muster(&["runs", "approve", &run]).expect(0);
    replicas[0].signal(Signal::CONT);

    let api = Api::serve(&system);
    let events = api.request("GET", &format!("runs/{run}/events")).send().unwrap();
    system.write("go", "");
    let mut notes = Vec::new();
    for line in std::io::BufRead::lines(std::io::BufReader::new(events)).map(Result::unwrap) {
        let note = line.strip_prefix("data: ").map(|data| serde_json::from_str::<Value>(data).unwrap()["note"].clone());
        notes.extend(note.filter(|note| note.as_str().is_some_and(|note| note.starts_with("note"))));
        if notes.last().is_some_and(|note| note == "note 3") {
            system.write("end", "");
        }
    }
    assert_eq!(json!(notes), json!(["note 1", "note 2", "note 3"]));
}

#[test]
fn the_live_check_refuses_to_drop_an_agent_that_an_open_run_has_yet_to_call() {
    let gated = "workflows.gated.steps = [{ id = 'a', agent = 'worker', approve = 'after' }, { id = 'b', agent = 'other' }]\n\
                 workflows.around.steps = [{ id = 'o', agent = 'gated' }]";
    let system = system(gated);
    let _replicas = system.start(&["worker"]);
    let run = system.run("around", json!(1))["run_id"].as_str().unwrap().to_owned();
    Peer::new(&system).await_stored("inbox.>", 0);
    let check = |old: &str| {
        system.write_manifest(&format!("{gated}\n{SYSTEM}").replace(old, "renamed"));
        system.muster(&["check", "--live"])
    };
    assert_has(&check("other").expect(1).stdout, &["no longer has `other`", &run]);
    check("worker").expect(0);
    system.muster(&["runs", "cancel", &run]).expect(0);
    check("other").expect(0);
}
