//! `muster contracts diff --recorded`.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::peer::Peer;
use crate::support::{Output, Process, System, assert_has, completed, each, eventually};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const NOTE: &str = r#"{"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}"#;

/// A contract that every note breaks, with its number as the value at fault.
const NO_NUMBER: &str = r#"{"type": "object", "properties": {"n": {"type": "string"}}}"#;

fn diff(system: &System, args: &str) -> Output {
    system.muster(&["contracts", "diff"].into_iter().chain(args.split(' ')).collect::<Vec<_>>())
}

#[track_caller]
fn recorded(system: &System, old_and_new: &str, code: i32) -> Value {
    diff(system, &format!("{old_and_new} --recorded 7d --json")).expect(code).json()["recorded"].take()
}

fn run_as(system: &System, id: &str, target: &str, input: &Value) -> Value {
    system.write("input.json", input.to_string());
    system.muster(&["run", target, "--id", id, "--input", "@input.json", "--json"]).json()
}

fn python(system: &System, args: &[&str]) -> Output {
    Process::spawn("python", Command::new("python3").args(args).current_dir(system.path(""))).finish().expect(0)
}

/// Each refusal as `ROOT STEP ITEM KIND ACTUAL`, in sorted order.
fn cases(recorded: &Value) -> Vec<String> {
    let describe = |case: &Value| {
        let parts = ["/root_run_id", "/step", "/item", "/kind", "/mismatches/0/actual"];
        let words = parts.iter().map(|part| case.pointer(part).unwrap()).filter(|part| !part.is_null());
        words.map(|word| word.as_str().map_or(word.to_string(), str::to_owned)).collect::<Vec<_>>().join(" ")
    };
    let mut cases: Vec<String> = recorded["refusals"].as_array().unwrap().iter().map(describe).collect();
    cases.sort();
    cases
}

#[test]
fn on_500_tickets_a_narrowed_contract_refuses_exactly_what_an_independent_script_finds() {
    let ticket = std::fs::read_to_string(format!("{ROOT}/examples/tickets/contracts/ticket/1.0.0.json")).unwrap();
    let system = System::with_files(
        "agents.classify = { binary = 'test-agent', accepts = 'ticket@1', concurrency = 64 }
         workflows.triage = { accepts = 'ticket@1', steps = [{ id = 'classify', agent = 'classify' }] }",
        &[("contracts/ticket/1.0.0.json", &ticket)],
    );
    // The workflow gives a ticket without a plan the default one, and records only the result.
    let without_some_plans = |(index, line): (usize, &str)| {
        let mut ticket: Value = serde_json::from_str(line).unwrap();
        if index % 7 == 0 {
            ticket.as_object_mut().unwrap().remove("plan");
        }
        format!("{ticket}\n")
    };
    let generated = python(&system, &[&format!("{ROOT}/examples/tickets/generate.py"), "500"]).stdout;
    system.write("tickets.jsonl", generated.lines().enumerate().map(without_some_plans).collect::<String>());
    let programs = system.start(&["classify"]);
    system.muster(&["batch", "triage", "tickets.jsonl", "--id", "day", "--quiet"]).expect(0);
    drop(programs);

    let narrowed = json!({
        "type": "object",
        "required": ["id", "plan", "body"],
        "properties": {
            "id": {"type": "string"},
            "plan": {"enum": ["free", "team"]},
            "body": {"type": "string", "minLength": 4, "maxLength": 60},
        },
    });
    system.write("contracts/ticket/2.0.0.json", narrowed.to_string());
    let mut plain = diff(&system, "ticket@1 ticket@2 --json").expect(0).json();
    let mut printed = diff(&system, "ticket@1 ticket@2 --recorded 7d --json").expect(1).json();
    let found = printed.as_object_mut().unwrap().remove("recorded").unwrap();
    plain["ok"] = json!(false);
    assert_eq!(printed, plain);

    let script = format!("{ROOT}/tests/it/recorded/refused_tickets.py");
    let expected: BTreeMap<String, Vec<String>> =
        serde_json::from_str(&python(&system, &[&script, "tickets.jsonl"]).stdout).unwrap();
    assert!((100..400).contains(&expected.len()));
    let run_and_paths = |case: &Value| {
        let mut paths: Vec<String> = serde_json::from_value(each(&case["mismatches"], "/path")).unwrap();
        paths.sort();
        (case["run_id"].as_str().unwrap().to_owned(), paths)
    };
    let refusals = found["refusals"].as_array().unwrap();
    assert_eq!(refusals.iter().map(run_and_paths).collect::<BTreeMap<_, _>>(), expected);
    assert_eq!(refusals.len(), expected.len());
    assert_eq!(json!([found["runs"], found["checked"], found["refused"]]), json!([500, 500, expected.len()]));
    for path in ["$.body", "$.plan"] {
        let rows = found["paths"].as_array().unwrap().iter().filter(|row| row["path"] == path);
        let count: u64 = rows.map(|row| row["count"].as_u64().unwrap()).sum();
        assert_eq!(count as usize, expected.values().flatten().filter(|at| *at == path).count());
    }
}

#[test]
fn each_handoff_counts_once_wherever_it_comes_from() {
    let system = System::with_files(
        r#"
        agents.echo = { binary = 'test-agent' }
        agents.writer = { binary = 'test-agent', produces = 'note@1' }
        agents.reader = { binary = 'test-agent', accepts = 'note@1' }
        agents.caller = { binary = 'test-agent', calls = ['writer', 'reader'] }

        [workflows.inner]
        accepts = 'note@1'
        steps = [{ id = 'read', agent = 'reader' }, { id = 'write', agent = 'writer', input = { output = { n = 4 } } }]

        [workflows.outer]
        accepts = 'note@1'
        produces = 'note@1'
        output = { n = 9 }
        steps = [
            { id = 'read', agent = 'reader' },
            { id = 'write', agent = 'writer', input = { output = { n = 2 } } },
            { id = 'nap', sleep = '1ms' },
            { id = 'again', agent = 'reader' },
            { id = 'nest', agent = 'inner', input = { n = 3 } },
            { id = 'after', agent = 'reader' },
            { id = 'list', agent = 'reader', for_each = 'input.list' },
        ]

        [workflows.people]
        steps = [
            { id = 'signal', wait_for = 'go', produces = 'note@1' },
            { id = 'question', ask = 'Which?', produces = 'note@1' },
            { id = 'write', agent = 'writer', input = { output = 'no note' } },
            { id = 'read', agent = 'reader' },
            { id = 'junk', agent = 'echo', input = 'no note' },
            { id = 'mended', agent = 'reader' },
        ]
        "#,
        &[("contracts/note/1.0.0.json", NOTE), ("strict.json", NO_NUMBER)],
    );
    let _programs = system.start(&["echo", "writer", "reader", "caller"]);
    completed(run_as(&system, "a", "outer", &json!({"n": 1, "list": [{"n": 5}, {"n": 5, "fail_until": 2}, {"n": 5}]})));

    let script = json!([
        {"call": "first", "target": "writer", "input": {"output": {"n": 6}}},
        {"call": "second", "target": "reader", "input": {"n": 6}},
        {"call": "third", "target": "reader", "input": {"n": 7}},
    ]);
    completed(run_as(&system, "b", "caller", &json!({"script": script})));

    system.muster(&["run", "people", "--id", "c", "--input", "{}", "--detach"]).expect(0);
    system.muster(&["runs", "signal", "c", "go", "--input", r#"{"n": 10}"#]).expect(0);
    let await_wait = |step: &str| {
        let waiting = || Some(system.show("c")["waiting"][0].take()).filter(|wait| wait["step"] == step);
        eventually(&format!("`{step}` waits"), waiting)["id"].as_str().unwrap().to_owned()
    };
    system.muster(&["runs", "answer", &await_wait("question"), "--input", r#"{"n": 11}"#]).expect(0);
    system.muster(&["escalations", "resolve", &await_wait("write"), "--payload", r#"{"n": 12}"#]).expect(0);
    system.muster(&["escalations", "resolve", &await_wait("mended"), "--payload", r#"{"n": 13}"#]).expect(0);
    completed(system.watch("c"));

    let found = recorded(&system, "note@1 strict.json", 1);
    let expected = [
        "a list 0 input 5",
        "a list 1 input 5",
        "a list 2 input 5",
        "a nest input 3",
        "a nest/write output 4",
        "a run_input 1",
        "a run_output 9",
        "a write output 2",
        "b first output 6",
        "b third input 7",
        "c mended correction 13",
        "c question answer 11",
        "c signal signal 10",
        "c write correction 12",
    ];
    assert_eq!(cases(&found), expected);
    assert_eq!(json!([found["runs"], found["checked"]]), json!([3, expected.len()]));
    assert_eq!(found["refusals"][0]["root_run_id"], "c", "the newest run comes first");
    let nested = found["refusals"].as_array().unwrap().iter().find(|case| case["step"] == "nest/write").unwrap();
    assert_eq!(system.show(nested["run_id"].as_str().unwrap())["target"], "inner");

    system.muster(&["forget", "a", "--yes"]).expect(0);
    let found = recorded(&system, "note@1 strict.json", 1);
    assert_eq!(cases(&found), expected[8..]);
    assert_eq!(found["unchecked"], json!([]));
}

#[test]
fn payloads_go_through_the_migrations_and_other_versions_are_named() {
    let with_claims = |claim: Value| {
        let language = json!({"type": "string", "default": "en"});
        json!({"properties": {"language": language, "claims": {"type": "array", "items": claim}}})
    };
    let first = with_claims(json!({"properties": {"src": {"type": "string"}}}));
    let mut second = with_claims(json!({"required": ["source"], "properties": {"source": {"type": "string"}}}));
    second["required"] = json!(["claims"]);
    let mut third = with_claims(json!({"properties": {"source": {"type": "string", "format": "uri"}}}));
    third["properties"]["language"] = json!({"type": "string"});
    third["required"] = json!(["language"]);
    let system = System::with_files(
        "agents.old = { binary = 'test-agent', accepts = 'findings@1' }
         agents.new = { binary = 'test-agent', accepts = 'findings@2' }",
        &[
            ("contracts/findings/1.0.0.json", &first.to_string()),
            ("contracts/findings/2.0.0.json", &second.to_string()),
        ],
    );
    let programs = system.start(&["old", "new"]);
    let url = "https://a.example";
    completed(run_as(&system, "fine", "old", &json!({"claims": [{"src": url}]})));
    completed(run_as(&system, "words", "old", &json!({"claims": [{"src": url}, {"src": "x\u{9b}2J"}, {"src": "y"}]})));
    completed(run_as(&system, "clash", "old", &json!({"claims": [{"src": url, "source": "another"}]})));
    completed(run_as(&system, "later", "new", &json!({"claims": []})));
    drop(programs);

    let as_they_are = recorded(&system, "findings@1 findings@2", 1);
    assert_eq!(json!([as_they_are["refused"], as_they_are["lacks_migration"]]), json!([2, true]));

    system.write("contracts/findings/3.0.0.json", third.to_string());
    system.write("contracts/findings/1-to-2.json", r#"{"steps": [{"rename": "claims[].src", "to": "source"}]}"#);
    system.write("contracts/findings/2-to-3.json", r#"{"steps": []}"#);
    let found = recorded(&system, "findings@1 findings@3", 1);
    assert_eq!(found["migrations"], json!(["findings/1-to-2", "findings/2-to-3"]));
    assert_eq!(each(&found["refusals"], "/run_id"), json!(["clash", "words"]));
    assert_eq!(each(&found["paths"], "/path"), json!(["$", "$.claims[].source"]));
    assert_eq!(each(&found["paths"], "/count"), json!([1, 1]));
    assert_eq!(found["other_versions"], json!({"findings@2.0.0": 1}));

    let files = "contracts/findings/1.0.0.json contracts/findings/3.0.0.json";
    assert_eq!(recorded(&system, files, 1)["refusals"], found["refusals"]);

    let text = diff(&system, "findings@1 findings@3 --recorded 7d").expect(1).stdout;
    assert_has(
        &text,
        &[
            "3 payloads of findings@1 in 4 runs, held against findings@3.0.0, through findings/1-to-2 and",
            "a payload that migration findings/1-to-2 can lift",
            r#"$.claims[1].source  "x\u009b2J""#,
            "left out: 1 payload of findings@2.0.0",
            "2 of 3 recorded payloads would be refused.",
        ],
    );
}

#[test]
fn evidence_never_makes_an_undecided_change_safe() {
    let with_pattern = |pattern: &str| json!({"type": "string", "pattern": pattern}).to_string();
    let system = System::with_files(
        "limits.retention = '1d'\nagents.reader = { binary = 'test-agent', accepts = 'code@1.0.0' }",
        &[("contracts/code/1.0.0.json", &with_pattern("^[a-z]+$")), ("new.json", &with_pattern("^[a-m]+$"))],
    );
    // No leader has made the streams yet.
    assert_has(&diff(&system, "code@1 new.json --recorded 1d").expect(1).stdout, &["no evidence either way"]);
    assert_eq!(recorded(&system, "code@1 code@1", 0)["checked"], 0);

    let _programs = system.start(&["reader"]);
    completed(system.run("reader", json!("abc")));
    let printed = diff(&system, "code@1 new.json --recorded 1d --json").expect(1).json();
    assert_eq!(json!([printed["ok"], printed["new_reads_old"]]), json!([false, "undecided"]));
    assert_has(printed["recorded"]["summary"].as_str().unwrap(), &["0 of 1 recorded payload", "the verdict stands"]);
    assert_eq!(printed["recorded"]["warnings"], json!([]));
    assert_has(&diff(&system, "code@1 code@1 --recorded 2d").expect(0).stdout, &["kept for 1day (`limits.retention`)"]);
    assert_eq!(diff(&system, "code@1 new.json --recorded 0s --json").expect(1).json()["recorded"]["runs"], 0);

    completed(system.run("reader", json!("xyz")));
    system.write("copy.json", with_pattern("^[a-z]+$"));
    assert_eq!(recorded(&system, "copy.json new.json", 1)["paths"][0]["examples"][0]["actual"], r#""xyz""#);

    // After an edit in place, nothing says which version the copy is of.
    system.write("contracts/code/1.0.0.json", with_pattern("^[a-m]+$"));
    assert_has(&diff(&system, "copy.json code@1 --recorded 1d").expect(2).stderr, &["cannot tell", "--contract"]);
    assert_eq!(recorded(&system, "copy.json code@1 --contract code@1", 1)["refused"], 1);
    assert_eq!(system.ran("reader", "start").len(), 2);
}

#[test]
fn large_payloads_are_checked_and_what_cannot_be_read_is_named() {
    let system = System::with_files(
        "agents.reader = { binary = 'test-agent', accepts = 'note@1', config = { output = 1 } }",
        &[("contracts/note/1.0.0.json", NOTE), ("strict.json", NO_NUMBER)],
    );
    let programs = system.start(&["reader"]);
    let inputs = [
        ("large", json!({"n": 1, "text": "a".repeat(600_000)})),
        ("huge", json!({"n": 2, "records": vec![json!({"a": 1}); 150_000]})),
        ("chunkless", json!({"n": 3, "text": "b".repeat(20_000)})),
        ("damaged", json!({"n": 4})),
    ];
    for (id, input) in &inputs {
        completed(run_as(&system, id, "reader", input));
    }
    drop(programs);
    let peer = Peer::new(&system);
    peer.delete(&peer.stored("blob.chunkless.>")[0]);
    peer.delete(&peer.stored("log.damaged.>")[0]);
    assert_eq!(cases(&recorded(&system, "note@1 strict.json", 1)), ["huge run_input 2", "large run_input 1"]);

    let args = ["contracts", "diff", "note@1", "strict.json", "--recorded", "1h"];
    let capped = Process::spawn("muster", system.capped("muster", 128).args(args)).finish().expect(1);
    assert_has(
        &capped.stdout,
        &[
            "not checked: run damaged: cannot replay the log",
            "not checked: run chunkless: the stored payload",
            "not checked: run huge: it would take about",
            "1 of 1 recorded payload would be refused. 3 of the runs and payloads could not be checked.",
        ],
    );
}

#[test]
fn the_runs_of_an_earlier_release_are_read() {
    let mut system = System::empty();
    let archive = format!("{ROOT}/tests/it/upgrade/26de4f1.tar.gz");
    Process::spawn("tar", Command::new("tar").args(["-xzmf", &archive]).current_dir(system.path("")))
        .finish()
        .expect(0);
    system.muster(&["keys", "init"]).expect(0);
    system.start_broker(&[]);
    system.write("new.json", r#"{"required": ["author"]}"#);
    let check = || diff(&system, "article@1 new.json --recorded 36500d --json").expect(1).json()["recorded"].take();

    // The only article in the store broke its contract, and still waits for a person.
    let listed = system.muster(&["runs", "list", "--limit", "100", "--json"]).expect(0).json();
    let started = listed["runs"].as_array().unwrap().iter().filter(|run| run["status"] != "pending").count();
    let found = check();
    assert_eq!(json!([found["runs"], found["checked"], found["unchecked"]]), json!([started, 0, []]));

    let _programs = system.start(&["publisher"]);
    let article = r#"{"title": "Bees", "body": "They hum."}"#;
    system.muster(&["escalations", "resolve", "escalation:0", "--payload", article]).expect(0);
    completed(system.watch("escalation"));
    assert_eq!(cases(&check()), ["escalation publish correction nothing"]);
}
