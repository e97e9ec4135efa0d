//! A changed classifier on 500 recorded tickets, against a script that knows nothing of Muster.

use std::process::Command;

use serde_json::{Map, Value, json};

use super::{listed, replay, with_workers, workers};
use crate::support::System;

const CLASSIFY: &str = include_str!("../../../examples/tickets/classify.py");
const LABELLED: &str = include_str!("../../../examples/tickets/contracts/labelled/1.0.0.json");

/// The example's scripts as workers, since a process for each ticket would take a minute.
const WORKERS: &str = r#"
import contextlib, functools, io, json, runpy, threading
LOCK = threading.Lock()
load = functools.cache(lambda script: runpy.run_path(script)["main"])

def call(script, task):
    with LOCK, contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        sys.stdin = io.StringIO(json.dumps(task.input))
        try:
            load(script)()
        except SystemExit:
            raise muster.Permanent("it cannot be classified")
    labelled = json.loads(output.getvalue())
    return muster.Reply(labelled, confidence=labelled["confidence"])

def classify(task): return call("classify.py", task)
def candidate(task): return call("classify_next.py", task)
"#;

const MANIFEST: &str = r#"
agents.classify.produces = "labelled@1"
agents.route = { binary = "test-agent", accepts = "labelled@1" }
workflows.triage.steps = [
  { id = "classify", agent = "classify", gate = { caveat_below = 0.6 } },
  { id = "route", agent = "route" },
  { id = "page", agent = "route", needs = ["classify"], when = "steps.classify.output.pressing" },
]
"#;

fn python(system: &System, args: &[&str]) -> String {
    let output = Command::new("python3").args(args).current_dir(system.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_changed_classifier_gives_exactly_the_cases_that_an_independent_script_finds() {
    let edits = [
        (r#""invoice", "tax", "payment"},"#, r#""payment"}, "tax": {"tax"},"#),
        (r#""outage", "locked"}"#, r#""outage", "crash"}"#),
        ("if not words:", r#"if {"office", "news"} <= words:"#),
    ];
    let changed = edits.iter().fold(CLASSIFY.to_owned(), |source, (old, new)| source.replace(old, new));
    let files = [
        ("classify.py", CLASSIFY),
        ("classify_next.py", &changed),
        ("generate.py", include_str!("../../../examples/tickets/generate.py")),
        ("expected.py", include_str!("tickets.py")),
        ("contracts/labelled/1.0.0.json", LABELLED),
    ];
    let system = with_workers(&format!("{}{MANIFEST}", workers(&["classify", "candidate"])), WORKERS, &files);
    system.write("tickets.jsonl", python(&system, &["generate.py", "500"]));
    let _processes = system.start(&["classify", "candidate", "route"]);
    system.muster(&["batch", "triage", "tickets.jsonl", "--id", "t"]).expect(1);
    let routed = system.ran("route", "start").len();

    let replayed = replay(&system, "classify --with candidate --yes --ignore confidence", 1);

    let describe = |case: &Value| {
        let ticket: Value = serde_json::from_str(case["preview"].as_str().unwrap()).unwrap();
        let mut fields: Vec<&str> =
            case["fields"].as_array().unwrap().iter().map(|f| &f.as_str().unwrap()[2..]).collect();
        fields.sort_unstable();
        (ticket["id"].as_str().unwrap().to_owned(), json!([case["findings"], fields]))
    };
    let found: Map<String, Value> = replayed["cases"].as_array().unwrap().iter().map(describe).collect();
    let expected: Map<String, Value> = serde_json::from_str(&python(&system, &["expected.py"])).unwrap();
    assert_eq!((found.len(), expected.len()), (500, 500));
    for (ticket, expected) in &expected {
        assert_eq!(&found[ticket], expected, "{ticket}");
    }
    for finding in ["failed", "breaks", "flips", "fixed", "changed"] {
        let count = expected.values().filter(|case| case[0].as_array().unwrap().contains(&json!(finding))).count();
        println!("{finding}: {count}");
        assert!(count > 0 && replayed["summary"]["findings"][finding] == count, "{finding}: {}", replayed["summary"]);
    }
    assert_eq!(system.ran("route", "start").len(), routed);
    assert!(listed(&system, &["--target", "candidate"]).is_empty());
}
