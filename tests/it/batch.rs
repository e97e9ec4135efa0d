//! `muster batch`: one result a line, in order, whatever becomes of the other lines.

use std::io::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::peer::Peer;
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

/// `cat` answers with its input. The workflow takes its types from its first step.
fn shop() -> System {
    let manifest = r#"
        agents.any.exec = ["cat"]
        agents.typed = { exec = ["cat"], accepts = "order@1" }
        workflows.orders.steps = [{ id = "take", agent = "typed" }]"#;
    let order = r#"{"type": "object", "required": ["id", "price"], "properties": {"price": {"type": "number"}}}"#;
    System::with_files(manifest, &[("contracts/order/1.0.0.json", order)])
}

#[test]
fn a_spreadsheet_gets_its_results_beside_its_rows_and_no_formula() {
    let system = shop();
    let _processes = system.start(&["typed"]);
    let sheet = "\u{feff}Orders;;\r\n\r\nid;price;status;=A1\r\n007;-1,5;\"Zoë\nsaid\";@x\r\n008;free;;\r\n";
    system.write("in.csv", sheet.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    system.write("out.csv", "earlier results");
    let args = ["batch", "orders", "in.csv", "--id", "b", "--output", "out.csv", "--decimal", "comma"];

    assert_has(&system.muster(&args[..7]).expect(2).stderr, &["in.csv: line 4", "-1,5", "--decimal comma"]);
    assert_eq!(system.muster(&["runs", "list", "--json"]).json()["runs"], json!([]));
    assert_eq!(system.read("out.csv"), "earlier results");

    let ended = system.muster(&args).expect(1);
    assert_has(&ended.stderr, &["Line 3 names the columns", "line 6: invalid", "is not a number"]);
    let rows = ended.json_lines();
    assert_eq!(each(&rows, "/run_id"), json!(["b-4", null]));
    assert_eq!(rows[0]["output"], json!({"id": "007", "price": -1.5, "status": "Zoë\nsaid", "=A1": "@x"}));
    let written = system.read("out.csv");
    let mut reader = csv::ReaderBuilder::new().delimiter(b';').from_reader(written.as_bytes());
    assert!(written.starts_with('\u{feff}'));
    let header: Vec<_> = reader.headers().unwrap().iter().map(str::to_owned).collect();
    assert_eq!(header[..6], ["id", "price", "status", "'=A1", "result.status", "result.output.id"]);
    let records: Vec<_> = reader.records().map(Result::unwrap).collect();
    let cells = |row: usize| records[row].iter().take(9).collect::<Vec<_>>();
    assert_eq!(cells(0), ["007", "-1,5", "Zoë\nsaid", "'@x", "complete", "007", "-1,5", "Zoë\nsaid", "'@x"]);
    assert_eq!(cells(1), ["008", "free", "", "", "invalid", "", "", "", ""]);
}

#[test]
fn standard_input_is_a_table_an_array_or_lines() {
    let system = shop();
    let _processes = system.start(&["any"]);
    for (text, outputs) in [
        ("id\tn\n007\t1\n", json!([{"id": "007", "n": "1"}])),
        ("[\n  1,\n  2\n]\n", json!([1, 2])),
        ("[1, 2]\n", json!([[1, 2]])),
    ] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(text.as_bytes()).unwrap();
        drop(writer);
        let batch = Process::spawn_with_stdin("batch", system.command("muster").args(["batch", "any", "-"]), reader);
        assert_eq!(each(&batch.finish().expect(0).json_lines(), "/output"), outputs, "{text}");
    }
}

#[test]
fn results_of_json_inputs_go_to_any_format_but_never_over_the_input() {
    let system = shop();
    let _processes = system.start(&["any"]);
    system.write("in.jsonl", "{\"a\": [1]}\n\"+1\"\n");
    let batch = |output: &str| system.muster(&["batch", "any", "in.jsonl", "--id", "b", "--output", output]);
    std::os::unix::fs::symlink("in.jsonl", system.path("link.csv")).unwrap();
    for (output, cause) in [("link.csv", "it is the input"), ("gone/a.csv", "not found"), ("a.xlsx", ".csv")] {
        assert_has(&batch(output).expect(2).stderr, &["cannot write", cause]);
    }

    batch("out.tsv").expect(0);
    let table = "\u{feff}a\tinput\tstatus\toutput.a\toutput\tconfidence\tcaveats\terror\tline\trun_id\r\n\
                 [1]\t\tcomplete\t[1]\t\t1.0\t\t\t1\tb-1\r\n\
                 \t'+1\tcomplete\t\t'+1\t1.0\t\t\t2\tb-2\r\n";
    assert_eq!(system.read("out.tsv"), table);
    batch("out.jsonl").expect(0);
    let rows = system.read("out.jsonl").lines().map(|line| line.parse::<serde_json::Value>().unwrap()).collect();
    assert_eq!(each(&rows, "/input"), json!([{"a": [1]}, "+1"]));
    assert_eq!(each(&rows, "/run_id"), json!(["b-1", "b-2"]));
}

#[test]
fn results_that_cannot_be_written_are_an_error() {
    let system = system();
    let _processes = system.start(&["echo"]);
    system.write("in.jsonl", r#"{"output": 1, "wait_for": "go"}"#);
    let batch = system.spawn(&["batch", "echo", "in.jsonl", "--output", "out.csv"]);
    system.await_starts("echo", 1);
    std::fs::create_dir(system.path("out.csv")).unwrap();
    system.write("go", "");
    assert_has(&batch.finish().expect(1).stderr, &["cannot write out.csv", "--id"]);
}

#[test]
fn every_run_gets_the_options_and_keyed_ones_are_submitted_in_the_order_of_the_file() {
    let system = system();
    system
        .write_manifest("agents.echo = { binary = 'test-agent', accepts = 'order@1', per_key.key = 'labels.import' }");
    system.leader().stop();
    let peer = Peer::new(&system);
    // A large line takes longer to submit than those after it, and an invalid one is not submitted at all.
    let line = |n: usize| match n % 10 {
        3 => "{}\n".to_owned(),
        5 => json!({"output": "x".repeat(200_000)}).to_string() + "\n",
        _ => json!({"output": n}).to_string() + "\n",
    };
    system.write("in.jsonl", (1..=40).map(line).collect::<String>());
    let options = ["--id", "b", "--label", "import=march", "--priority", "low", "--after", "48h"];
    let _batch = system.spawn(&[&["batch", "echo", "in.jsonl"], &options[..]].concat());

    let tasks: Value = peer.await_stored("inbox.leader.*", 36).iter().map(|task| task.content()).collect();
    let ids: Value = (1..=40).filter(|n| n % 10 != 3).map(|n| format!("b-{n}")).collect();
    assert_eq!(each(&tasks, "/task_id"), ids);
    let first = &tasks[0]["body"];
    assert_eq!((&first["labels"], &first["priority"]), (&json!({"import": "march"}), &json!("low")));
    assert!(first["start_at"].is_u64() && first["start_at"] == tasks[35]["body"]["start_at"]);
}

#[test]
fn a_run_that_has_expired_before_it_is_read_is_not_called_invalid() {
    for is_wholly_removed in [false, true] {
        let system = System::new("agents.echo.binary = 'test-agent'\nlimits.retention = '1s'");
        let (leader, _echo, peer) = (system.leader(), system.agent("echo"), Peer::new(&system));
        system.write("in.jsonl", json!({"wait_for": "go", "text": "x".repeat(40_000)}).to_string());
        let batch = system.spawn(&["batch", "echo", "in.jsonl", "--id", "b"]);
        system.await_starts("echo", 1);
        peer.await_stored("index.run.*", 1);
        batch.signal(Signal::STOP);
        system.write("go", "");
        if is_wholly_removed {
            peer.await_stored("index.run.*", 0);
        } else {
            peer.await_stored("inbox.>", 0);
            leader.stop().expect(0);
            peer.stored("blob.>").iter().for_each(|chunk| peer.delete(chunk));
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        batch.signal(Signal::CONT);

        let row = batch.finish().expect(1).json_lines()[0].take();
        assert_eq!((&row["run_id"], &row["status"]), (&json!("b-1"), &json!("unknown")), "{row}");
        let error = row["error"].as_str().unwrap();
        assert!(error.contains("it has expired") || error.contains("no longer on the broker"), "{error}");
    }
}
