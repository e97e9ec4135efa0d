//! An agent that KEDA scales to zero. These tests read the broker's monitoring port as KEDA's scaler does, and start
//! and stop replicas in its place.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{documents, get_json, monitor_address};
use crate::support::{Process, System, assert_has, completed, eventually};

/// A project in which `worker` may have no replica, and its leader as the overlay starts it.
fn scaled_to_zero(manifest: &str, files: &[(&str, &str)]) -> (Process, System) {
    let mut system = System::empty();
    files.iter().for_each(|(file, text)| system.write(file, text));
    system.write_manifest(manifest);
    system.start_broker(&["-m", "-1"]);
    let (url, monitor) = (system.url.clone().unwrap(), format!("http://{}", monitor_address(&system)));
    let broker = ["--broker", &url, "--broker-monitor", &monitor, "--broker-account", "$G"];
    system.muster(&[&["deploy", "k8s", "--scale", "worker=0..4"], &broker[..]].concat()).expect(0);
    assert_has(&system.read("deploy/k8s/keda/kustomization.yaml"), &["MUSTER_OPEN_PRIORITY_LANES"]);
    system.env.push(("MUSTER_OPEN_PRIORITY_LANES".into(), "1".into()));
    (system.leader(), system)
}

fn scaler(system: &System, agent: &str) -> Option<Value> {
    let mut scalers = documents(system, "deploy/k8s/keda/scalers.yaml").into_iter();
    scalers.find(|scaler| scaler["metadata"]["name"] == agent).map(|mut scaler| scaler["spec"].take())
}

/// What each trigger of `worker` counts, without those that count nothing. It fails if a trigger has no consumer.
fn lags(system: &System) -> BTreeMap<String, u64> {
    let named = |list: &Value, name: &Value| {
        let found = list.as_array().unwrap().iter().find(|item| item["name"] == *name);
        found.unwrap_or_else(|| panic!("the broker has no {name}")).clone()
    };
    let mut lags = BTreeMap::new();
    for trigger in scaler(system, "worker").unwrap()["triggers"].as_array().unwrap() {
        let metadata = &trigger["metadata"];
        let text = |key: &str| metadata[key].as_str().unwrap();
        let (address, account) = (text("natsServerMonitoringEndpoint"), text("account"));
        let answer = get_json(&format!("http://{address}/jsz?acc={account}&consumers=true&config=true"));
        let stream =
            named(&named(&answer["account_details"], &metadata["account"])["stream_detail"], &metadata["stream"]);
        let consumer = named(&stream["consumer_detail"], &metadata["consumer"]);
        let lag = consumer["num_pending"].as_u64().unwrap() + consumer["num_ack_pending"].as_u64().unwrap();
        if lag > 0 {
            lags.insert(text("consumer").to_owned(), lag);
        }
    }
    lags
}

#[track_caller]
fn await_lags(system: &System, expected: Value) {
    eventually(&format!("KEDA would count {expected}"), || (json!(lags(system)) == expected).then_some(()));
}

#[test]
fn tasks_of_every_priority_are_counted_until_they_end() {
    let (_leader, system) = scaled_to_zero("agents.worker.binary = 'test-agent'", &[]);
    assert_eq!(lags(&system), BTreeMap::new());
    let runs = ["high", "normal", "low"].map(|priority| {
        let words = ["run", "worker", "--input", r#"{"wait_for": "go"}"#, "--priority", priority, "--detach"];
        system.muster(&words).expect(0).stdout.trim().to_owned()
    });
    runs.iter().for_each(|run| system.await_stalled(run, "has no live replica"));
    let one_each = json!({"worker~any~high": 1, "worker~any": 1, "worker~any~low": 1});
    await_lags(&system, one_each.clone());

    let _replica = system.agent("worker");
    system.await_starts("worker", 3);
    // Running tasks count too, or their replica would be stopped under them.
    assert_eq!(json!(lags(&system)), one_each);
    system.write("go", "");
    runs.iter().for_each(|run| drop(completed(system.watch(run))));
    await_lags(&system, json!({}));
}

#[test]
fn a_suspended_handler_needs_no_replica_until_it_is_woken() {
    let (_leader, system) = scaled_to_zero("limits.suspend_after = '0s'\nagents.worker.binary = 'test-agent'", &[]);
    let replica = system.agent("worker");
    let run = system.submit("worker", json!({"script": [{"sleep": "long", "for": "1h"}]}));
    eventually("it is suspended", || (system.show(&run)["steps"][0]["status"] == "suspended").then_some(()));
    await_lags(&system, json!({}));
    replica.stop().expect(0);

    system.muster(&["runs", "wake", &run]).expect(0);
    await_lags(&system, json!({"worker~any": 1}));
    let _replica = system.agent("worker");
    completed(system.watch(&run));
}

#[test]
fn a_message_is_counted() {
    let manifest = "agents.adam = { exec = ['cat'], talks_to = ['worker'] }\nagents.worker.exec = ['cat']";
    let (_leader, system) = scaled_to_zero(manifest, &[]);
    let sent = system.muster(&["send", "--from", "adam", "worker", "Wake up."]).expect(0).stdout;
    await_lags(&system, json!({"worker~mail": 1}));
    let _replica = system.agent("worker");
    crate::messages::consumed(&system, sent.trim());
    await_lags(&system, json!({}));
}

#[test]
fn a_task_that_an_older_replica_has_passed_on_is_counted() {
    let schema = |moods: &str| format!(r#"{{"type": "object", "properties": {{"mood": {{"enum": {moods}}}}}}}"#);
    let (calm, any_mood) = (schema(r#"["calm"]"#), schema(r#"["calm", "cross"]"#));
    let newer = "contracts/note/1.1.0.json";
    let manifest = "agents.worker = { binary = 'test-agent', accepts = 'note@1' }";
    let (_leader, system) = scaled_to_zero(manifest, &[("contracts/note/1.0.0.json", &calm), (newer, &any_mood)]);
    std::fs::remove_file(system.path(newer)).unwrap();
    let older = system.agent("worker");
    system.write(newer, &any_mood);

    let run = system.submit("worker", json!({"mood": "cross"}));
    await_lags(&system, json!({"worker~note~1-1-0": 1}));
    older.stop().expect(0);
    let _replica = system.agent("worker");
    completed(system.watch(&run));
}

#[test]
fn a_stated_range_replaces_the_default() {
    let system = System::empty();
    system.write_manifest(
        r#"models.m = { provider = "openai", model = "m" }
        agents.worker.worker = ["python3", "worker.py"]
        agents.usual = { exec = ["cat"], replicas = 2 }
        agents.elsewhere = { exec = ["cat"], replicas = 0 }
        agents.rare = { exec = ["cat"], replicas = 0 }
        teams.desk = { model = "m", mode = "coordinate", members = ["worker", "rare"] }"#,
    );
    let output = system.muster(&["deploy", "k8s", "--scale", "worker=0..40", "--scale", "rare=0..1"]).expect(0);
    let range = |agent| scaler(&system, agent).map(|spec| json!([spec["minReplicaCount"], spec["maxReplicaCount"]]));
    assert_eq!(json!(["worker", "usual", "elsewhere", "rare"].map(range)), json!([[0, 40], [2, 10], null, [0, 1]]));
    assert_has(&output.stdout, &["deploy/k8s/keda"]);
    assert_has(&output.stderr, &["while `worker` has no replica", "`description`"]);
    assert!(!output.stderr.contains("rare"), "{output:?}");
}
