//! What scripts rely on: exit codes, the JSON, ids, and that bad input queues nothing.

mod descriptions;
mod editing;
mod logs;

use std::fs::File;

use serde_json::{Value, json};

use crate::support::{Process, System, assert_has, each};

const ECHO: &str = r#"
agents.echo.binary = "test-agent"
workflows.flow.steps = [{ id = "say", agent = "echo" }]
workflows.each.steps = [{ id = "say", agent = "echo", for_each = "input", on_error = "continue" }]
workflows.signed.steps = [{ id = "say", agent = "echo", approve = "after" }]
"#;

fn runs(system: &System) -> Value {
    system.muster(&["runs", "list", "--json"]).expect(0).json()["runs"].take()
}

#[test]
fn bad_input_names_its_cause_and_queues_nothing() {
    let article = r#"{"type": "object", "required": ["body"], "properties": {"body": {"type": "string"},
        "link": {"type": "string", "format": "uri"}, "at": {"type": "string", "format": "date-time"}}}"#;
    let manifest = r#"
        agents.editor = { binary = "test-agent", accepts = "article@1" }
        workflows.edit.steps = [{ id = "edit", agent = "editor" }]
        workflows.wrap.steps = [{ id = "edit", agent = "edit", input = { body = "{{ input.text }}" } }]"#;
    let system = System::with_files(manifest, &[("contracts/article/1.0.0.json", article), ("cut.json", "{\n\"a\":")]);
    let _leader = system.leader();
    let deep = format!("{{\"body\": \"\", \"x\": {}{}}}", "[".repeat(70), "]".repeat(70));
    let cases: &[(&[&str], &[&str])] = &[
        (&["run", "editr", "x"], &["`editr`", "did you mean `editor`"]),
        (&["batch", "editr", "cut.json"], &["did you mean `editor`"]),
        (&["batch", "edit", "gone.jsonl"], &["cannot read gone.jsonl"]),
        (&["batch", "edit", "cut.json"], &["indented JSON", "jq"]),
        (&["inbox", "peek", "editr"], &["did you mean `editor`"]),
        (&["run", "edit", "--input", "{body: 1}"], &["--input is not valid JSON", "column 2"]),
        (&["run", "edit", "--input", "@cut.json"], &["cut.json is not valid JSON", "line 2"]),
        (&["run", "edit", "--input", "@gone.json"], &["cannot read gone.json"]),
        (&["run", "edit", "--input", "cut.json"], &["@cut.json"]),
        (&["run", "edit", "--input", "-"], &["standard input is empty"]),
        (&["run", "edit", "--input", r#"{"title": "t"}"#], &["$.body", "article@1.0.0"]),
        (&["run", "editor", "--input", r#"{"body": 7}"#], &["$.body", "string", "7"]),
        (&["run", "edit", "--input", r#"{"body": "", "link": "no uri"}"#], &["$.link", "uri"]),
        (&["run", "edit", "--input", r#"{"body": "", "at": "today"}"#], &["$.at", "date-time"]),
        (&["run", "edit", r#"{"body": ""}"#], &["--input takes an object"]),
        (&["run", "wrap", "--input", "{}"], &["input.text", "undefined"]),
        (&["run", "wrap", "--input", r#"{"text": 7}"#], &["$.body"]),
        (&["run", "edit", "--input", &deep], &["limits.depth"]),
        (&["run", "edit", "--input", r#"{"body": ""}"#, "--id", ""], &["cannot be the id"]),
        (&["run", "edit", "--wait", "soon"], &["--wait", "soon"]),
        (&["runs", "show", "nobody"], &["there is no run `nobody`"]),
        (&["runs", "approve", "nobody:0"], &["there is no run `nobody`"]),
        (&["runs", "list", "--status", "done"], &["done", "complete"]),
    ];
    for (args, causes) in cases {
        let refused = system.muster(args).expect(2);
        assert_has(&refused.stderr, causes);
        assert_eq!(refused.stdout, "");
    }
    system.write("bad.toml", "name = \"test\"\n\n[agents.editor]\nbinary = \"x\"\ntimout = \"5m\"\n");
    let refused = system.muster(&["run", "editor", "--manifest", "bad.toml"]).expect(2);
    assert_has(&refused.stderr, &["bad.toml:5", "unknown key `timout`", "did you mean `timeout`"]);

    assert_eq!(runs(&system), json!([]));
    assert_eq!(system.muster(&["inbox", "peek", "leader", "--json"]).json()["tasks"], json!([]));
}

#[test]
fn the_exit_code_says_how_the_run_ended() {
    let mut system = System::new(ECHO);
    let _processes = system.start(&["echo"]);
    let cases = [
        ("flow", json!({}), 0, "complete"),
        ("flow", json!({"fail": true}), 1, "failed"),
        ("signed", json!({}), 3, "waiting"),
        ("each", json!([{}, {"fail": true}]), 4, "partial"),
    ];
    for (target, input, code, status) in cases {
        let report = system.muster(&["run", target, "--input", &input.to_string(), "--json"]).expect(code).json();
        let run = report["run_id"].as_str().unwrap();
        assert_eq!(report["status"], status);
        assert_eq!(system.muster(&["runs", "watch", run, "--json"]).expect(code).json(), report);
        assert_eq!(system.show(run), report);
        let listed = system.muster(&["runs", "list", "--status", status, "--json"]).json();
        assert_eq!(each(&listed["runs"], "/run_id"), json!([run]));
    }
    let first = system.muster(&["runs", "list", "--limit", "3", "--json"]).json();
    let rest = system.muster(&["runs", "list", "--before", &first["next"].to_string(), "--json"]).json();
    assert_eq!((each(&rest["runs"], "/status"), &rest["next"]), (json!(["complete"]), &Value::Null));

    system.kill_broker();
    assert_has(&system.muster(&["run", "flow"]).expect(1).stderr, &["127.0.0.1"]);
}

#[test]
fn the_report_has_the_documented_fields_and_plain_output_is_only_the_result() {
    let system = System::new(ECHO);
    let _processes = system.start(&["echo"]);
    let report = system.run("flow", json!({"confidence": 0.84, "output": "hi"}));
    let expected = json!({"schema_version": "1.0.0", "target": "flow", "input": {"confidence": 0.84, "output": "hi"},
        "status": "complete", "output": "hi", "confidence": 0.84, "caveats": [], "decisions": [], "errors": []});
    let result = json!({"step": "say", "agent": "echo", "status": "complete", "attempt": 1, "contract": null,
        "confidence": 0.84, "output": "hi", "sources": [], "error": null});
    for (found, expected) in [(&report, expected), (&report["results"][0], result)] {
        expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(found.get(key), Some(value), "{key}"));
    }
    for text in ["/run_id", "/created_at", "/trace_id", "/results/0/message_id", "/results/0/timestamp"] {
        assert!(report.pointer(text).unwrap().is_string(), "{text}");
    }

    let plain = system.muster(&["run", "flow", "déjà vu"]).expect(0);
    assert_eq!(plain.stdout, "déjà vu\n");
    assert_has(&plain.stderr, &["say: complete"]);
    system.write("in.json", "\u{feff}\"piped\"\r\n");
    let mut command = system.command("muster");
    command.args(["run", "echo", "--input", "-", "--quiet"]);
    let piped = Process::spawn_with_stdin("muster", &mut command, File::open(system.path("in.json")).unwrap()).finish();
    assert_eq!((piped.stdout.as_str(), piped.stderr.as_str()), ("piped\n", ""));
}

#[test]
fn an_id_is_joined_or_refused_whatever_characters_it_has() {
    let system = System::new(ECHO);
    let _processes = system.start(&["echo"]);
    let ids = ["order.42", "order_42", "order%2E42", "order 42", "order.*", ">", "*", "ü/…:0", &"é".repeat(60)];
    for id in ids {
        let ask = |target, text| system.spawn(&["run", target, text, "--id", id, "--json"]);
        for report in [ask("flow", id), ask("flow", id)].map(|racer| racer.finish().expect(0).json()) {
            assert_eq!((&report["run_id"], &report["output"]), (&json!(id), &json!(id)));
        }
        for other in [ask("flow", "another input"), ask("echo", id)] {
            assert_has(&other.finish().expect(2).stderr, &["exists already"]);
        }
    }
    assert_eq!(system.ran("echo", "start").len(), ids.len());
    assert_eq!(runs(&system).as_array().unwrap().len(), ids.len());

    for input in [r#"{"a": 1, "b": {"c": 2, "d": 3}}"#, r#"{"b":{"d":3,"c":2},"a":1}"#] {
        system.muster(&["run", "flow", "--input", input, "--id", "reordered"]).expect(0);
    }
}

#[test]
fn a_run_outlives_detach_and_wait_and_can_be_streamed() {
    let system = System::new(ECHO);
    let _processes = system.start(&["echo"]);
    let run = ["run", "flow", "--input", r#"{"wait_for": "go"}"#, "--id", "slow"];
    assert_eq!(system.muster(&[&run[..], &["--detach"]].concat()).expect(0).stdout, "slow\n");
    system.await_starts("echo", 1);
    let impatient = system.muster(&[&run[..], &["--wait", "50ms", "--json"]].concat()).expect(3);
    assert_eq!(impatient.json()["status"], "running");
    assert_has(&impatient.stderr, &["muster runs watch slow"]);

    let streaming = system.spawn(&[&run[..], &["--stream"]].concat());
    system.write("go", "");
    let events = streaming.finish().expect(0).json_lines();
    let (last, earlier) = events.as_array().unwrap().split_last().unwrap();
    assert_eq!((&last["type"], &last["status"]), (&json!("done"), &json!("complete")));
    assert_eq!(earlier.iter().filter(|event| event["type"] == "result").count(), 1);
    assert_eq!(system.ran("echo", "start").len(), 1);
}

#[test]
fn terminal_escapes_from_an_agent_stay_text() {
    let manifest = r#"
        agents.loud = { exec = ["sh", "-c", "printf '\\033[2Jnote\\n' >&2; printf '\\033]0;title\\007'"], stdout = "text" }
        agents.angry.exec = ["sh", "-c", "printf '\\033[2Jwhy\\n' >&2; exit 65"]
        workflows.signed.steps = [{ id = "say", agent = "loud", approve = "after" }]"#;
    let system = System::new(manifest);
    let processes = system.start(&["loud", "angry"]);
    let commands: [&[&str]; 7] = [
        &["run", "loud", "--id", "a"],
        &["run", "angry", "--id", "b"],
        &["run", "signed", "--id", "c"],
        &["run", "loud", "--stream"],
        &["runs", "show", "a"],
        &["runs", "show", "b"],
        &["escalations", "show", "c"],
    ];
    for args in commands {
        let output = system.muster(args);
        let printed = output.stdout + &output.stderr;
        assert!(printed.contains("\\u001b") && !printed.contains(['\x1b', '\x07']), "{args:?}: {printed:?}");
    }
    assert!(processes.iter().all(|process| !process.log().contains('\x1b')));
    assert_eq!(system.show("a")["output"], "\x1b]0;title\x07");
}

#[test]
fn keys_init_adds_only_what_is_missing() {
    use std::os::unix::fs::PermissionsExt;
    let system = System::empty();
    system.write_manifest(ECHO);
    let identities = system.read("identities.toml");
    for key in std::fs::read_dir(system.path(".muster/keys")).unwrap().map(|entry| entry.unwrap().path()) {
        assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(!identities.contains(std::fs::read_to_string(key).unwrap().trim()));
    }
    assert_has(&system.read(".muster/.gitignore"), &["*"]);
    assert_eq!(system.muster(&["keys", "init", "--json"]).expect(0).json()["added"], json!([]));
    assert_eq!(system.read("identities.toml"), identities);

    system.write("muster.toml", system.read("muster.toml") + "agents.new.binary = \"test-agent\"\n");
    assert_eq!(system.muster(&["keys", "init", "--json"]).expect(0).json()["added"], json!(["new"]));
    assert_has(&system.read("identities.toml"), &identities.lines().collect::<Vec<_>>());
}
