//! Workflows in code. Most tests run twice: with a Rust handler, and with a worker that has no SDK.
//!
//! tests/agent/scripted.rs lists the steps of the scripts.

mod calls;
mod crashes;
mod deploys;
mod reports;
mod streams;
mod suspension;
mod trial;

use serde_json::{Value, json};

use crate::support::{Process, System, eventually};

const RUST: &str = "agents.code.binary = 'test-agent'";
const WORKER: &str = "agents.code.worker = ['python3', 'scripted.py']\nagents.code.config.name = 'code'";
const KINDS: [&str; 2] = [RUST, WORKER];

/// Makes every wait a suspension, so that each operation is followed by a replay.
const ALWAYS_SUSPEND: &str = "limits.suspend_after = '0s'";
/// Keeps a handler that waits for a call alive for as long as any test.
const NEVER_SUSPEND: &str = "limits.suspend_after = '10m'";

/// The agent `code` follows scripts. It may call itself, and `echo`, which obeys its input and gives it back.
fn manifest(kind: &str, more: &str) -> String {
    format!("{more}\n{kind}\nagents.code.calls = ['code', 'echo']\nagents.echo.binary = 'test-agent'")
}

fn project(kind: &str, more: &str) -> System {
    println!("with {kind}");
    let files = [("scripted.py", include_str!("../../agent/scripted.py"))];
    let mut system = System::with_files(&manifest(kind, more), &files);
    system.env.push(("MUSTER_HTTP_ADDR".into(), "127.0.0.1:0".into()));
    system
}

fn started(kind: &str, more: &str) -> (Vec<Process>, System) {
    let system = project(kind, more);
    (system.start(&["code", "echo"]), system)
}

fn call(name: &str, input: Value) -> Value {
    json!({"call": name, "target": "echo", "input": input})
}

/// A call that gives this output.
fn gives(name: &str, output: impl Into<Value>) -> Value {
    call(name, json!({"output": output.into()}))
}

/// A call that gives this output once a file of its name exists.
fn gated(name: &str, output: impl Into<Value>) -> Value {
    call(name, json!({"wait_for": name, "output": output.into()}))
}

fn with(mut step: Value, key: &str, value: impl Into<Value>) -> Value {
    step[key] = value.into();
    step
}

fn script(steps: Value) -> Value {
    json!({"script": steps})
}

/// The status of a step, or null.
fn status_of(report: &Value, step: &str) -> Value {
    let found = report["steps"].as_array().unwrap().iter().find(|found| found["id"] == step);
    found.map(|step| step["status"].clone()).unwrap_or_default()
}

#[track_caller]
fn await_status(system: &System, run: &str, step: &str, status: &str) {
    eventually(&format!("{step} is {status}"), || (status_of(&system.show(run), step) == status).then_some(()));
}

/// Waits until a replica has suspended a handler. The report does not say so while the handler's call is running.
#[track_caller]
fn await_suspension(replica: &Process) {
    eventually("a handler is suspended", || replica.probe("/metrics").1.contains("status=\"suspended\"").then_some(()));
}

fn signal(system: &System, run: &str, name: &str, payload: Value) {
    system.muster(&["runs", "signal", run, name, "--input", &payload.to_string()]).expect(0);
}

fn calls_made(system: &System) -> usize {
    system.ran("echo", "start").len()
}
