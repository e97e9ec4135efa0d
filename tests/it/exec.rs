//! Agents that are a command, started once for each task.

use serde_json::{Value, json};

use crate::support::{Process, System, completed, each, eventually};

/// A system whose agent `tool` is a shell script.
fn host(script: &str, settings: &str) -> (System, Process, Process) {
    let manifest = format!("[agents.tool]\nexec = [\"sh\", \"tool.sh\"]\n{settings}");
    let system = System::with_files(&manifest, &[("tool.sh", script)]);
    let leader = system.leader();
    let mut command = system.command("muster-agent");
    command.arg("tool").env("MUSTER_KEY_FILE", system.path(".muster/keys/tool.key")).env("NATS_TOKEN", "unused");
    let agent = Process::spawn("tool", command.env("TMPDIR", system.path("")));
    (system, leader, agent)
}

#[test]
fn the_command_gets_its_task_in_the_environment_and_no_keys() {
    let (system, _leader, _agent) =
        host("env > env.txt; cp \"$MUSTER_CONTEXT_FILE\" context.json; cat", "env = { STYLE = \"formal\" }");
    let input = json!({"text": "$(touch leaked); `touch leaked`", "confidence": 0.25});
    let report = system.run("tool", input.clone());
    assert_eq!((&report["output"], &report["confidence"]), (&input, &json!(0.25)));
    assert!(!system.path("leaked").exists());

    let env = system.read("env.txt");
    let var = |name: &str| env.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    assert_eq!(var("MUSTER_RUN_ID"), report["run_id"].as_str());
    assert_eq!(var("MUSTER_TASK_ID"), report["results"][0]["task_id"].as_str());
    assert_eq!(var("TRACEPARENT").unwrap().split('-').nth(1), report["trace_id"].as_str());
    assert_eq!((var("MUSTER_ATTEMPT"), var("STYLE")), (Some("1"), Some("formal")));
    assert_eq!(["MUSTER_KEY_FILE", "NATS_URL", "NATS_TOKEN"].map(var), [None; 3]);
    assert_eq!(serde_json::from_str::<Value>(&system.read("context.json")).unwrap()["request"], input);
    assert!(!std::path::Path::new(var("MUSTER_CONTEXT_FILE").unwrap()).exists());
}

#[test]
fn a_command_may_decline_the_request() {
    let (system, _leader, _agent) = host("cat \"$MUSTER_CONTEXT_FILE\"", "request = false");
    for input in [json!("small"), json!("large".repeat(10_000))] {
        assert_eq!(completed(system.run("tool", input)).get("request"), Some(&Value::Null));
    }
}

#[test]
fn exit_65_fails_for_good_and_any_other_is_retried() {
    let (system, _leader, _agent) = host("read code; echo \"no luck $code\" >&2; exit $code", "max_attempts = 2");
    for (code, classes) in [(65, json!(["permanent"])), (1, json!(["retryable", "retryable"]))] {
        let report = system.run("tool", json!(code));
        assert_eq!(each(&report["results"], "/error/class"), classes);
        assert!(report["errors"][0]["message"].as_str().unwrap().contains(&format!("no luck {code}")), "{report:#}");
    }
    assert_eq!(system.run("tool", json!(0))["waiting"][0]["cause"], "bad_output");
}

#[test]
fn standard_error_becomes_progress_and_text_output_a_string() {
    let script = "until [ -e go ]; do echo halfway >&2; sleep 0.05; done; echo plain words";
    let (system, _leader, _agent) = host(script, "stdout = \"text\"");
    let client = system.spawn(&["run", "tool", "--json"]);
    client.await_log("halfway");
    system.write("go", "");
    assert_eq!(completed(client.finish().json()), "plain words");
}

#[test]
fn a_command_may_ignore_a_large_input_and_may_not_flood_its_output() {
    let script = "[ -e flood ] && exec yes; echo 1";
    let (system, _leader, _agent) = host(script, "");
    system.write("input.json", json!("x".repeat(300_000)).to_string());
    assert_eq!(completed(system.muster(&["run", "tool", "--input", "@input.json", "--json"]).json()), 1);
    system.write("flood", "");
    assert_eq!(each(&system.run("tool", json!({}))["results"], "/error/code"), json!(["limit"]));
}

/// Neither the script nor its child gives way to SIGTERM.
const STUBBORN: &str = "trap '' TERM; sleep 600 & echo $$ $! > pids.tmp; mv pids.tmp pids; wait";

fn await_family(system: &System) -> String {
    eventually("the command has started", || Some(system.read("pids")).filter(|pids| !pids.is_empty()))
}

/// A zombie counts as gone: in a container, nobody may be there to reap it.
fn await_gone(family: &str) {
    for pid in family.split_whitespace() {
        eventually("the command and its child are gone", || {
            let state = std::process::Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
            matches!(state.trim_ascii().first(), None | Some(b'Z')).then_some(())
        });
    }
}

#[test]
fn a_timeout_ends_the_command_and_its_children() {
    let (system, _leader, _agent) = host(STUBBORN, "timeout = \"1s\"\nmax_attempts = 1");
    assert_eq!(each(&system.run("tool", json!({}))["results"], "/error/code"), json!(["timeout"]));
    await_gone(&await_family(&system));
}

#[test]
fn a_cancel_ends_the_command_and_its_children() {
    let (system, _leader, _agent) = host(STUBBORN, "");
    let run = system.submit("tool", json!({}));
    let family = await_family(&system);
    system.muster(&["runs", "cancel", &run]).expect(0);
    await_gone(&family);
}

#[test]
fn the_command_does_not_outlive_a_killed_host() {
    let (system, _leader, agent) = host(STUBBORN, "");
    system.submit("tool", json!({}));
    let family = await_family(&system);
    drop(agent);
    await_gone(&family);
}
