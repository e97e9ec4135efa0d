//! A payload with a title and no body never starts the next agent, and a person decides what happens.

use serde_json::{Value, json};

use crate::support::{Process, System, assert_has, each};

const ARTICLE: &str = r#"{"type": "object", "required": ["title", "body"],
    "properties": {"title": {"type": "string"}, "body": {"type": "string"}}}"#;
const WHOLE: &str = r#"{"title": "T", "body": "B"}"#;

fn manifest(writer: &str, publisher: &str) -> String {
    format!(
        r#"agents.research.binary = "test-agent"
        agents.writer = {{ binary = "test-agent", {writer} }}
        agents.publisher = {{ binary = "test-agent", {publisher} }}
        workflows.news.steps = [
          {{ id = "research", agent = "research" }}, {{ id = "write", agent = "writer" }}, {{ id = "publish", agent = "publisher" }},
        ]"#
    )
}

/// Run `r` waits, with the leader, `research`, `publisher` and `writer` running in that order.
fn escalated(writer: &str) -> (System, Vec<Process>, Value) {
    let files = [("contracts/article/1.0.0.json", ARTICLE)];
    let system = System::with_files(&manifest(writer, r#"accepts = "article@1""#), &files);
    let processes = system.start(&["research", "publisher", "writer"]);
    let stopped = system.muster(&["run", "news", "--input", r#"{"title": "T"}"#, "--id", "r"]).expect(3);
    assert_has(&stopped.stderr, &["$.body", "muster escalations resolve r:0"]);
    let wait = system.muster(&["escalations", "show", "r:0", "--json"]).expect(0).json()["waiting"][0].take();
    assert_eq!((&wait["producer"], &wait["consumer"]), (&json!("writer"), &json!("publisher")));
    assert_eq!((each(&wait["mismatches"], "/path"), &wait["payload"]), (json!(["$.body"]), &json!({"title": "T"})));
    assert!(wait["mismatches"][0]["expected"].is_string() && wait["mismatches"][0]["actual"].is_string());
    assert_eq!(starts(&system), [1, 1, 0]);
    (system, processes, wait)
}

fn starts(system: &System) -> [usize; 3] {
    ["research", "writer", "publisher"].map(|agent| system.ran(agent, "start").len())
}

#[test]
fn a_corrected_payload_goes_on_and_repeats_no_step() {
    for (writer, cause) in [("", "bad_input"), (r#"produces = "article@1""#, "bad_output")] {
        let (system, _processes, wait) = escalated(writer);
        assert_eq!(wait["cause"], cause);
        let resolve = |args: &[&str]| system.muster(&[&["escalations", "resolve", "r:0"], args].concat());
        assert_has(&resolve(&["--payload", r#"{"title": "T", "body": 1}"#]).expect(2).stderr, &["$.body"]);
        assert_has(&resolve(&["--accept"]).expect(2).stderr, &["--payload"]);

        resolve(&["--payload", WHOLE]).expect(0);
        assert_eq!(system.watch("r")["output"], json!({"title": "T", "body": "B"}));
        assert_eq!(starts(&system), [1, 1, 1]);
    }
}

#[test]
fn a_retry_waits_again_until_a_deploy_fixes_the_producer() {
    let (system, mut processes, _) = escalated(r#"produces = "article@1""#);
    system.muster(&["escalations", "resolve", "r", "--retry"]).expect(0);
    assert_eq!(each(&system.watch("r")["waiting"], "/id"), json!(["r:1"]));

    processes.pop().unwrap().stop();
    let fixed = r#"produces = "article@1", config.output = { title = "T", body = "B" }"#;
    system.write_manifest(&manifest(fixed, r#"accepts = "article@1""#));
    let _writer = system.agent("writer");
    system.muster(&["escalations", "resolve", "r", "--retry"]).expect(0);
    assert_eq!(system.watch("r")["status"], "complete");
    assert_eq!(starts(&system), [1, 3, 1]);
}

#[test]
fn a_retry_goes_on_once_a_deploy_fixes_the_consumer() {
    let (system, processes, _) = escalated("");
    drop(processes);
    system.write("contracts/article/1.1.0.json", ARTICLE.replace(r#"["title", "body"]"#, r#"["title"]"#));
    let _processes = system.start(&["publisher"]);
    system.muster(&["escalations", "resolve", "r", "--retry"]).expect(0);
    assert_eq!(system.watch("r")["output"], json!({"title": "T"}));
    assert_eq!(starts(&system), [1, 1, 1]);
}

#[test]
fn fail_ends_the_run_with_the_reason() {
    let (system, _processes, _) = escalated("");
    system.muster(&["escalations", "resolve", "r", "--fail", "--reason", "stale news", "--by", "desk"]).expect(0);
    let ended = system.muster(&["runs", "watch", "r"]).expect(1);
    assert_has(&ended.stderr, &["desk failed the run (stale news)", "$.body"]);
    assert_eq!(starts(&system), [1, 1, 0]);
}
