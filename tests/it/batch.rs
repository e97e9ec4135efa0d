//! `muster batch`: one result a line, in order, whatever becomes of the other lines.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Process, System, assert_has, each, eventually};

fn system() -> System {
    let manifest = r#"agents.echo = { binary = "test-agent", accepts = "order@1" }"#;
    System::with_files(manifest, &[("contracts/order/1.0.0.json", r#"{"type": "object", "required": ["output"]}"#)])
}

#[test]
fn bad_lines_and_failed_runs_stop_no_other_and_the_order_holds() {
    let system = system();
    let _processes = system.start(&["echo"]);
    let lines =
        [r#"{"output": 1, "wait_for": "go"}"#, "{oops", "", r#"{"output": 4, "fail": true}"#, "{}", r#"{"output": 6}"#];
    system.write("in.jsonl", format!("\u{feff}{}", lines.join("\r\n")));
    let batch = system.spawn(&["batch", "echo", "in.jsonl"]);
    eventually("the last line is done before the first", || system.ran("echo", "end").pop());
    system.write("go", "");

    let ended = batch.finish().expect(1);
    let rows = ended.json_lines();
    assert_eq!(each(&rows, "/line"), json!([1, 2, 4, 5, 6]));
    assert_eq!(each(&rows, "/status"), json!(["complete", "invalid", "failed", "invalid", "complete"]));
    assert_eq!(each(&rows, "/output"), json!([1, null, null, null, 6]));
    assert_has(&ended.stderr, &["line 2: invalid: not valid JSON", "line 4: failed", "$.output", "2 complete"]);

    system.write("cr.jsonl", lines.join("\r"));
    assert_has(&system.muster(&["batch", "echo", "cr.jsonl"]).expect(1).stderr, &["CR alone"]);
}

#[test]
fn the_same_id_goes_on_where_it_was_interrupted() {
    let system = system();
    let _processes = system.start(&["echo"]);
    let line = |n: u32| json!({"output": n, "wait_for": if n < 4 { "in.jsonl" } else { "go" }}).to_string() + "\n";
    system.write("in.jsonl", (0..12).map(line).collect::<String>());
    let args = ["batch", "echo", "in.jsonl", "--id", "march", "--parallel", "2"];
    let batch = system.spawn(&args);
    system.await_starts("echo", 6);
    batch.signal(Signal::INT);
    batch.finish().expect(130);
    assert_eq!(system.ran("echo", "start").len(), 6);

    system.write("go", "");
    assert_eq!(each(&system.muster(&args).expect(0).json_lines(), "/output"), json!((0..12).collect::<Vec<_>>()));
    assert_eq!(system.ran("echo", "start").len(), 12);

    system.write("in.jsonl", line(0) + &line(99));
    let edited = system.muster(&args).expect(1).json_lines();
    assert_eq!(each(&edited, "/status"), json!(["complete", "invalid"]));
    assert_has(&edited[1]["error"].to_string(), &["exists already"]);
}

#[test]
fn a_line_waits_for_a_broker_that_is_away() {
    let mut system = System::new("agents.worker.binary = \"test-agent\"");
    let (_replicas, (reader, mut lines)) = (system.start(&["worker"]), std::io::pipe().unwrap());
    let batch = Process::spawn_with_stdin("batch", system.command("muster").args(["batch", "worker", "-"]), reader);
    writeln!(lines, "100").unwrap();
    system.await_starts("worker", 1);
    system.kill_broker();
    writeln!(lines, "2").unwrap();
    batch.await_log("cannot submit line 2 yet");
    system.start_broker(&[]);
    drop(lines);
    assert_eq!(each(&batch.finish().expect(0).json_lines(), "/output"), json!([100, 2]));
}
