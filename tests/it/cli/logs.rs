//! `muster logs`, and the logs in a report.

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::peer::Peer;
use crate::support::{Process, System, assert_has, completed, each, eventually};

const MANIFEST: &str = r#"
limits.drain = "1s"
limits.suspend_after = "100ms"
agents.printer = { worker = ["python3", "printer.py"], concurrency = 20, max_attempts = 2, secrets = ["SHOP_PIN"] }
agents.hasty = { worker = ["python3", "printer.py"], timeout = "2s", max_attempts = 1 }
agents.shell.exec = ["sh", "-c", "echo careful >&2; cat"]
agents.rust.binary = "test-agent"
workflows.each.steps = [{ id = "say", agent = "printer", for_each = "input", max_parallel = 20 }]
workflows.inner.steps = [{ id = "warn", agent = "shell" }, { id = "say", agent = "printer" }]
workflows.outer.steps = [{ id = "first", agent = "shell" }, { id = "then", agent = "inner" }]
workflows.wrapped.steps = [{ id = "all", agent = "each" }, { id = "last", agent = "shell" }]
"#;

/// A project whose workers can import the Python SDK.
pub fn with_sdk(manifest: &str, files: &[(&str, &str)]) -> System {
    let mut system = System::with_files(manifest, files);
    system.env.push(("PYTHONPATH".into(), concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python").into()));
    system
}

fn start(agents: &[&str]) -> (System, Vec<Process>) {
    let mut system = with_sdk(MANIFEST, &[("printer.py", include_str!("printer.py"))]);
    let variables = [
        ("SHOP_PIN", "1234-5678"),
        ("SHOP_API_KEY", "sk-abcdefgh"),
        ("SHOP_HEADERS", "authorization=Bearer 0123456789"),
        ("SHOP_REGION", "north-west"),
        ("SHOP_DB", "postgres://app:hunter2hunter2@db/shop"),
    ];
    system.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let processes = system.start(agents);
    (system, processes)
}

fn id(report: &Value) -> &str {
    report["run_id"].as_str().unwrap()
}

fn logs(system: &System, run: &str, options: &[&str]) -> Value {
    system.muster(&[&["logs", run, "--json"], options].concat()).expect(0).json()["logs"].take()
}

#[test]
fn tasks_that_run_side_by_side_each_have_only_their_own_lines() {
    let (system, _processes) = start(&["printer"]);
    let items: Value = (0..20).map(|n| json!({"case": "mingle", "name": format!("c{n}"), "crowd": 20})).collect();
    let report = system.run("each", items);
    assert_eq!((&report["status"], report.get("logs")), (&json!("complete"), None));
    let found = logs(&system, id(&report), &[]);
    let own: Value = (0..20).map(|n| format!("printed c{n}\nthread c{n}\nlogged c{n}\nunended c{n}")).collect();
    assert_eq!((each(&found, "/printed"), each(&found, "/item")), (own, (0..20).collect()));
}

#[test]
fn a_failure_in_a_nested_run_shows_its_traceback_everywhere() {
    let (system, _processes) = start(&["printer", "shell"]);
    let input = json!({"case": "raise", "print": "\u{1b}[2Jlooking"}).to_string();
    let failed = system.muster(&["run", "outer", "--input", &input, "--id", "r"]).expect(1).stderr;
    let traceback = ["in look_up", "KeyError: 'lost'", "direct cause", "ValueError: no order in attempt 2"];
    assert_has(&failed, &traceback);
    assert_has(&failed, &["muster logs r"]);
    assert_has(&system.muster(&["runs", "show", "r"]).expect(0).stdout, &traceback);

    let shown = system.muster(&["logs", "r"]).expect(0).stdout;
    assert_has(&shown, &traceback);
    assert_has(&shown, &["first: shell, attempt 1, complete at ", "then/say: printer, attempt 1, failed at "]);
    assert_has(&shown, &["\n  careful\n", "\n  \\u001b[2Jlooking\n", "no order in attempt 1"]);
    assert!(!shown.contains('\u{1b}') && !shown.contains("_handler.py"), "{shown}");

    let api = Api::serve(&system);
    let all = logs(&system, "r", &[]);
    assert_eq!(each(&all, "/step"), json!(["first", "then/warn", "then/say", "then/say"]));
    assert_eq!(api.get("runs/r/logs").expect(200)["logs"], all);
    assert_eq!(api.get("runs/r").expect(200)["logs"], json!([all[2], all[3]]));
    assert_eq!(logs(&system, "r", &["--step", "then"]), json!([all[1], all[2], all[3]]));
    assert_eq!(api.get("runs/r/logs?step=then/warn").expect(200)["logs"], json!([all[1]]));
    assert_eq!(each(&logs(&system, id(&all[1]), &[]), "/step"), json!(["warn", "say", "say"]));

    assert_has(&system.muster(&["logs", "r", "--step", "frist"]).expect(2).stderr, &["did you mean `first`"]);
    assert_has(&system.muster(&["logs", "nobody"]).expect(2).stderr, &["no run `nobody`"]);
    for (route, status) in [("runs/nobody/logs", 404), ("runs/r/logs?after=x", 400), ("runs/r/logs?step=x", 400)] {
        api.get(route).expect(status);
    }
}

#[test]
fn each_start_has_a_log_through_a_suspension_and_a_deploy() {
    let (system, mut processes) = start(&["printer"]);
    let await_logs = |run: &str, ended: Value| {
        eventually("the starts have ended", || Some(logs(&system, run, &[])).filter(|all| each(all, "/ended") == ended))
    };
    let run = system.submit("printer", json!({"case": "sleep", "print": "tired"}));
    await_logs(&run, json!(["suspended"]));
    system.muster(&["runs", "wake", &run]).expect(0);
    let found = await_logs(&run, json!(["suspended", "complete"]));
    assert_eq!(each(&found, "/printed"), json!(["tired", "tired\nawake"]));
    assert_eq!(each(&found, "/attempt"), json!([1, 1]));

    let run = system.submit("printer", json!({"case": "hang", "print": "hanging"}));
    processes[1].await_log("hanging");
    processes.remove(1).stop().expect(0);
    let next = system.agent("printer");
    next.await_log("hanging");
    system.muster(&["runs", "cancel", &run]).expect(0);
    let found = await_logs(&run, json!(["stopped", "stopped"]));
    assert_eq!(each(&found, "/printed"), json!(["hanging", "hanging"]));
    assert_eq!(each(&found, "/traceback"), json!([null, null]));
    assert_ne!(found[0]["replica"], found[1]["replica"]);
}

#[test]
fn a_timeout_a_death_and_a_panic_each_say_where() {
    let (system, _processes) = start(&["printer", "hasty", "rust"]);
    let timed_out = system.run("hasty", json!({"case": "hang", "print": "waiting"}));
    assert_eq!([&timed_out["errors"][0]["code"], &timed_out["logs"][0]["printed"]], ["timeout", "waiting"]);
    assert_has(timed_out["logs"][0]["traceback"].as_str().unwrap(), &["await asyncio.Event().wait()"]);

    completed(system.run("printer", json!({"print": "another customer"})));
    system.write("load-slowly", "");
    let run = system.submit("printer", json!({"case": "die", "print": "last words"}));
    eventually("the task is handed back with its log", || {
        (each(&logs(&system, &run, &[]), "/ended") == json!(["worker_died"])).then_some(())
    });
    std::fs::remove_file(system.path("load-slowly")).unwrap();
    let died = system.watch(&run);
    let found = logs(&system, &run, &[]);
    assert_eq!(found[0]["ended"], "worker_died");
    assert!(found.as_array().unwrap().iter().all(|log| log["printed"] == "last words"), "{found:#}");
    assert_has(died["logs"][1]["traceback"].as_str().unwrap(), &["`python3` ", "out of luck"]);
    assert!(!format!("{died}{found}").contains("another customer"));

    let panicked = system.run("rust", json!({"panic": true}));
    assert_has(panicked["logs"][0]["traceback"].as_str().unwrap(), &["tests/agent/obedient.rs:", "asked to panic"]);
}

#[test]
fn a_silent_task_stores_nothing_a_secret_is_never_stored_and_forget_erases_the_rest() {
    let (system, _processes) = start(&["printer"]);
    let peer = Peer::new(&system);
    let notes = || peer.stored("note.>").into_iter().filter(|note| note.subject.contains(".log-")).count();
    let silent = system.run("printer", json!({}));
    assert_eq!((notes(), logs(&system, id(&silent), &[])), (0, json!([])));
    assert_has(&system.muster(&["logs", id(&silent)]).expect(0).stderr, &["no output"]);

    let leaked = system.run("printer", json!({"case": "leak"}));
    assert_eq!(
        leaked["logs"][0]["printed"],
        "[redacted] [redacted] north-west postgres://app:[redacted]@db/shop\n[redacted]"
    );
    assert_has(leaked["logs"][0]["traceback"].as_str().unwrap(), &["[redacted] is refused"]);
    assert!(!leaked.to_string().contains("1234-5678"));
    assert_eq!(notes(), 1);
    system.muster(&["forget", id(&leaked), "--yes"]).expect(0);
    assert_eq!(notes(), 0);
}

#[test]
fn much_output_is_bounded_comes_in_pages_and_stays_out_of_the_log_of_the_run() {
    let (system, _processes) = start(&["printer", "shell"]);
    let report = system.run("wrapped", json!(vec![json!({"print": "ab", "times": 50_000}); 150]));
    let found = logs(&system, id(&report), &[]);
    assert_eq!(each(&found, "/item"), (0..150).map(Some).chain([None]).collect::<Value>());
    assert_eq!((&found[0]["printed"], &found[0]["truncated"]), (&json!("ab".repeat(8192)), &json!(true)));

    let api = Api::serve(&system);
    let first = api.get(&format!("runs/{}/logs", id(&report))).expect(200);
    let rest = api.get(&format!("runs/{}/logs?after={}", id(&report), first["next"].as_str().unwrap())).expect(200);
    assert_eq!(json!([&first, &rest].map(|page| page["logs"].as_array().unwrap().clone()).concat()), found);
    assert_eq!(rest["next"], Value::Null);
    let entries = Peer::new(&system).stored("log.>");
    assert!(!entries.is_empty());
    assert!(entries.iter().all(|entry| !String::from_utf8_lossy(&entry.payload).contains("abababababab")));
}
