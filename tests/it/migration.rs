//! Producers and consumers that are deployed at different times.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::support::{System, assert_has, each, eventually};

const V1: &str = r#"{"type": "object", "required": ["text"], "properties": {"text": {"type": "string"}}}"#;
const V2: &str = r#"{"type": "object", "required": ["body"], "properties": {"body": {"type": "string"}}}"#;
const LIFT: &str = r#"{"steps": [{"rename": "text", "to": "body"}]}"#;

fn manifest(produces: u32, accepts: &str) -> String {
    let field = if produces == 1 { "text" } else { "body" };
    format!(
        r#"agents.producer = {{ binary = "test-agent", produces = "note@{produces}", config.output.{field} = "hi" }}
        agents.consumer = {{ binary = "test-agent", accepts = {accepts} }}
        workflows.flow.steps = [{{ id = "make", agent = "producer" }}, {{ id = "use", agent = "consumer" }}]"#
    )
}

fn usage(system: &System, since: &str) -> Value {
    system.muster(&["contracts", "usage", "--since", since, "--json"]).expect(0).json()["contracts"].take()
}

/// Ends the traffic also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn a_whole_migration_under_traffic_fails_no_run() {
    let system = System::with_files(&manifest(1, "'note@1'"), &[("contracts/note/1.0.0.json", V1)]);
    // The leader and the client are never deployed again, and never learn of v2.
    system.write("client/muster.toml", system.read("muster.toml"));
    system.write("client/contracts/note/1.0.0.json", V1);
    for shared in [".muster", "identities.toml"] {
        std::os::unix::fs::symlink(system.path(shared), system.path("client").join(shared)).unwrap();
    }
    let _leader = system.leader();
    let (mut producer, mut consumer) = (system.agent("producer"), system.agent("consumer"));
    let (stop, done) = (AtomicBool::new(false), AtomicUsize::new(0));
    let traffic = || {
        let mut reports = Vec::new();
        while !stop.load(SeqCst) {
            reports.push(system.muster(&["run", "flow", "--json", "--manifest", "client"]).json());
            done.fetch_add(1, SeqCst);
        }
        reports
    };
    let more_runs = || {
        let goal = done.load(SeqCst) + 3;
        eventually("more runs are done", || (done.load(SeqCst) >= goal).then_some(()));
    };
    let check = |produces, accepts, code| {
        system.write_manifest(&manifest(produces, accepts));
        system.muster(&["check", "--live"]).expect(code).stdout
    };
    let roll = |replica: &mut _, name| {
        let old = std::mem::replace(replica, system.agent(name));
        more_runs();
        old.stop().expect(0);
        more_runs();
    };
    let both = "['note@1', 'note@2']";

    let reports = std::thread::scope(|scope| {
        let (stop, traffic) = (Stop(&stop), scope.spawn(traffic));
        more_runs();
        system.write("contracts/note/2.0.0.json", V2);
        system.write("contracts/note/1-to-2.json", LIFT);
        assert_has(&check(2, "'note@1'", 1), &["`consumer` does not accept"]);
        assert_has(&check(2, both, 1), &["first deploy `consumer`"]);
        assert_has(&check(2, "'note@2'", 1), &["no running replica of `consumer` accepts"]);

        check(1, both, 0);
        roll(&mut consumer, "consumer");
        assert_has(&check(2, "'note@2'", 1), &["until `producer` has switched"]);
        assert_eq!(usage(&system, "1h")[0]["can_drop"], false);

        check(2, both, 0);
        roll(&mut producer, "producer");
        let quiet =
            eventually("v1 falls to zero", || Some(usage(&system, "1s")).filter(|it| it[0]["can_drop"] == true));
        assert_eq!((&quiet[0]["sent"], &quiet[0]["accepted"]), (&json!({}), &json!({})));

        std::fs::remove_file(system.path("contracts/note/1-to-2.json")).unwrap();
        std::fs::remove_file(system.path("contracts/note/1.0.0.json")).unwrap();
        check(2, "'note@2'", 0);
        roll(&mut consumer, "consumer");
        drop(stop);
        traffic.join().unwrap()
    });

    let mut ways: Vec<Value> = Vec::new();
    for report in &reports {
        assert_eq!(each(&report["results"], "/status"), json!(["complete", "complete"]), "{report:#}");
        let received = &report["results"][1]["metadata"]["received"];
        let way = json!([received["contract"], received["migrations"].get(0), report["output"]]);
        ways.extend(Some(way).filter(|way| !ways.contains(way)));
    }
    let expected = json!([
        ["note@1.0.0", null, {"text": "hi"}],
        ["note@1.0.0", "note/1-to-2", {"body": "hi"}],
        ["note@2.0.0", null, {"body": "hi"}],
    ]);
    assert_eq!(json!(ways), expected);
    let usage = usage(&system, "1h");
    for (side, who) in [("sent", "producer"), ("accepted", "consumer")] {
        let counts = [0, 1].map(|version| usage[version][side][who]["count"].as_u64().unwrap());
        assert_eq!(counts.iter().sum::<u64>(), reports.len() as u64, "{usage:#}");
    }
}

#[test]
fn check_live_will_not_strand_a_queued_task_or_edit_a_running_contract() {
    let files = [("contracts/note/1.0.0.json", V1), ("contracts/note/2.0.0.json", V2)];
    let system = System::with_files(&manifest(1, "'note@1'"), &files);
    let mut processes = system.start(&["producer"]);
    system.submit("flow", json!({}));
    let peek = || system.muster(&["inbox", "peek", "consumer", "--json"]).json()["tasks"].get(0).cloned();
    assert_eq!(eventually("the task is queued", peek)["contract"], "note@1.0.0");

    system.write("contracts/note/1.0.0.json", V1.replace("string", "integer"));
    assert_has(&system.muster(&["check", "--live"]).expect(1).stdout, &["running with a different schema"]);
    system.write("contracts/note/1.0.0.json", V1);

    processes.pop().unwrap().stop();
    system.write_manifest(&manifest(2, "'note@2'"));
    system.muster(&["check"]).expect(0);
    assert_has(&system.muster(&["check", "--live"]).expect(1).stdout, &["1 queued"]);
    assert_eq!(usage(&system, "1h")[0]["queued"], 1);
}

#[test]
fn a_major_version_that_only_a_new_replica_takes_reaches_one() {
    let files = [("contracts/note/1.0.0.json", V1), ("contracts/note/2.0.0.json", V2)];
    let system = System::with_files(&manifest(1, "'note@1'"), &files);
    let _old = system.start(&["consumer"]);
    system.write_manifest(&manifest(2, "['note@1', 'note@2']"));
    let (new, _producer) = (system.agent("consumer"), system.agent("producer"));
    for _ in 0..6 {
        assert_eq!(each(&system.run("flow", json!({}))["results"], "/status"), json!(["complete", "complete"]));
    }
    assert_eq!(each(&json!(system.ran("consumer", "start")), "/pid"), json!(vec![new.pid(); 6]));
}

#[test]
fn an_old_replica_reads_a_newer_minor_if_it_can_and_else_passes_it_on() {
    let schema = |moods: &str| format!(r#"{{"type": "object", "properties": {{"mood": {{"enum": {moods}}}}}}}"#);
    let manifest = r#"agents.producer = { binary = "test-agent", produces = "note@1" }
        agents.consumer = { binary = "test-agent", accepts = "note@1", max_attempts = 1 }
        workflows.flow.steps = [{ id = "make", agent = "producer" }, { id = "use", agent = "consumer" }]"#;
    let system = System::with_files(manifest, &[("contracts/note/1.0.0.json", &schema(r#"["calm"]"#))]);
    let _old = system.start(&["consumer"]);
    system.write("contracts/note/1.1.0.json", schema(r#"["calm", "cross"]"#));
    let _producer = system.agent("producer");
    let readable = system.run("flow", json!({"mood": "calm"}));
    assert_eq!(readable["results"][1]["metadata"]["received"]["contract"], "note@1.1.0");

    let run = system.submit("flow", json!({"mood": "cross"}));
    let stalled = eventually("the run says why it waits", || {
        system.show(&run)["steps"][1]["stalled"].as_str().map(str::to_owned)
    });
    assert_has(&stalled, &["consumer", "1.1"]);
    let new = system.agent("consumer");
    let report = system.watch(&run);
    assert_eq!(each(&report["results"], "/status"), json!(["complete", "failed", "complete"]));
    assert_eq!((&report["status"], &report["errors"]), (&json!("complete"), &json!([])));
    assert_eq!(system.ran("consumer", "start")[1]["pid"], new.pid());
}

#[test]
fn a_chain_of_migrations_and_defaults_gives_the_handler_one_shape() {
    let version = |number: &str, field: &str, schema: Value| {
        json!({"type": "object", "additionalProperties": false, "required": ["schema_version", field],
            "properties": {"schema_version": {"const": number}, field: schema}})
    };
    let list = |field: &str| json!({"type": "array", "items": {"type": "object", "required": [field]}});
    let mut newest = version("3", "facts", list("url"));
    newest["properties"]["tone"] = json!({"type": "string", "default": "plain"});
    newest["properties"]["facts"]["items"]["properties"] = json!({"url": {"type": "string", "format": "uri"}});
    let either = json!({"anyOf": [version("1", "items", list("link")), version("2", "facts", list("link"))]});
    let files = [
        ("facts/1.0.0", version("1", "items", list("link"))),
        ("facts/2.0.0", version("2", "facts", list("link"))),
        ("facts/3.0.0", newest),
        (
            "facts/1-to-2",
            json!({"steps": [{"rename": "items", "to": "facts"}, {"set": "schema_version", "value": "2"}]}),
        ),
        (
            "facts/2-to-3",
            json!({"steps": [{"rename": "facts[].link", "to": "url"}, {"set": "schema_version", "value": "3"}]}),
        ),
        ("either/1.0.0", either),
    ];
    let mut system = System::empty();
    files.iter().for_each(|(file, json)| system.write(&format!("contracts/{file}.json"), json.to_string()));
    system.write_manifest(
        r#"agents.old = { binary = "test-agent", produces = "facts@1" }
        agents.new = { binary = "test-agent", accepts = ["facts@1", "facts@3"] }
        agents.any = { binary = "test-agent", accepts = "either@1" }
        workflows.flow.steps = [{ id = "a", agent = "old" }, { id = "b", agent = "any" }, { id = "c", agent = "new", needs = ["a"] }]"#,
    );
    assert_eq!(system.muster(&["check", "--json"]).expect(0).json()["findings"], json!([]));
    system.start_broker(&[]);
    let _processes = system.start(&["old", "new", "any"]);

    let report = system.run("flow", json!({"schema_version": "1", "items": [{"link": "urn:a"}]}));
    assert_eq!(report["output"], json!({"schema_version": "3", "facts": [{"url": "urn:a"}], "tone": "plain"}));
    let lifted = report["results"].as_array().unwrap().iter().find(|result| result["step"] == "c").unwrap();
    let received =
        json!({"contract": "facts@1.0.0", "producer": "old", "migrations": ["facts/1-to-2", "facts/2-to-3"]});
    assert_eq!(lifted["metadata"]["received"], received);
    assert_eq!(system.run("any", json!({"schema_version": "2", "facts": []}))["status"], "complete");
    let mixed = system.muster(&["run", "any", "--input", r#"{"schema_version": "2", "items": []}"#]).expect(2);
    assert_has(&mixed.stderr, &["$.facts"]);

    let report = system.run("flow", json!({"schema_version": "1", "items": [{"link": "no uri"}]}));
    assert_has(&report["waiting"][0]["reason"].to_string(), &["$.facts[0].url", "after migration facts/2-to-3"]);
    assert_eq!(system.ran("new", "start").len(), 1);
}
